"""Real ranks, in groups of two, three and one."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from raylrl.commands.selftest.tiny import random_groups
from raylrl.errors import DamagedCheckpoint
from raylrl.learner.snapshot import restore_checkpoint, take_snapshot
from raylrl.records import Batch
from raylrl.store import shards
from raylrl.store.checkpoints import SavedModel
from tests.support.learner import relative_error, trainer_of, weights_of, with_targets
from tests.support.ppo import with_rewards
from tests.support.ranks import fork_ranks, found_by_ranks

LEARNER = "models.policy.learner"
PPO = "algo=ppo", "kl.coef=0.5", f"{LEARNER}.micro_batch_tokens=25"
CASES = {f"zero{stage}": [*PPO, f"{LEARNER}.zero={stage}"] for stage in range(4)}
CASES |= {f"zero{stage}-offload": [*CASES[f"zero{stage}"], f"{LEARNER}.offload=true"] for stage in (2, 3)}
CASES["zero3-lora"] = [*CASES["zero3"], "models.policy.lora.rank=4"]
BF16 = {f"zero{stage}-bf16": [*CASES[f"zero{stage}"], "models.policy.dtype=bfloat16"] for stage in range(4)}


def step(trainer, number, **changes):
    examples = with_rewards(random_groups(seed=number))
    return trainer.step(Batch("rl", with_targets(trainer, [replace(examples[0], **changes), *examples[1:]]), lr=1e-3))


def everything_of(trainer):
    head = trainer.model.module.value_head
    with_head = trainer.model._tensors | dict(head.named_parameters("value_head"))
    without_head = trainer.model._tensors
    trainer.model._tensors = with_head
    weights = {name: trainer.model.whole_master_weight(name).clone() for name in with_head}
    trainer.model._tensors = without_head
    return weights


def next_update(trainer):
    before = everything_of(trainer)
    step(trainer, 3)
    return {name: tensor - before[name] for name, tensor in everything_of(trainer).items()}


def saved_by_all(trainer, place):
    saved_by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(saved_by_rank, take_snapshot(trainer.model, str(place))())
    return SavedModel.merge_ranks(saved_by_rank)


def resumed(folder, words, place, saved):
    trainer = trainer_of(folder, *words)
    restore_checkpoint(trainer.model, str(place), saved, with_reference=True)
    return trainer


def save_on_two(folder, results):
    found = {}
    for case, words in (CASES | BF16).items():
        trainer = trainer_of(folder, *words)
        trainer.reset_optimizer_and_reference()
        step(trainer, 1)
        step(trainer, 2)
        saved = saved_by_all(trainer, results / case)
        (results / f"{case}-{torch.distributed.get_rank()}.json").write_text(saved.model_dump_json())
        found[case] = next_update(trainer)
        trainer = resumed(folder, words, results / case, saved)
        found[case, "again"] = next_update(trainer)
        trainer = resumed(folder, words, results / case, saved)
        found[case, "skipped"] = step(trainer, 9, reward=float("nan"))["nonfinite_updates"], next_update(trainer)
    trainer = trainer_of(folder, f"{LEARNER}.micro_batch_tokens=25", "models.policy.weight_decay=1")
    before, examples = weights_of(trainer), random_groups()
    trainer.step(Batch("rl", [replace(examples[0], advantage=float("inf")), *examples[1:]], lr=1e-2))
    return found | {"one bad reply": relative_error(weights_of(trainer), before)}


def resume(folder, results):
    def update(case, words, change=lambda saved: saved):
        saved = SavedModel.model_validate_json((results / f"{case}-0.json").read_text())
        return next_update(resumed(folder, words, results / case, change(saved)))

    found = {case: update(case, words) for case, words in CASES.items()}
    found["zero3 as zero1"] = update("zero3", CASES["zero1"])
    found["zero0 as zero3"] = update("zero0", CASES["zero3"])
    return found | {"no moments": update("zero3", CASES["zero3"], lambda saved: saved.replace(updates={}))}


@pytest.fixture(scope="module")
def found(llama, tmp_path_factory):
    return found_by_ranks("tests.learner.test_snapshot", llama, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("case", [*CASES, "zero3 as zero1", "zero0 as zero3"])
@pytest.mark.slow
def test_saved_on_two_workers_the_next_update_is_the_same_on_another_number(found, case, workers):
    error = relative_error(found[f"{workers}-0"][case], found["2-0"][case.split()[0]])
    print(f"relative error {error:.2g}")
    assert error < 1e-4


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.slow
def test_without_its_moments_the_next_update_is_another(found, workers):
    assert relative_error(found[f"{workers}-0"]["no moments"], found["2-0"]["zero3"]) > 0.1


@pytest.mark.parametrize("case", CASES | BF16)
@pytest.mark.slow
def test_on_the_same_workers_the_next_update_is_the_same_bit_for_bit(found, case):
    assert relative_error(found["2-0"][case, "again"], found["2-0"][case]) == 0


@pytest.mark.parametrize("case", CASES | BF16)
@pytest.mark.slow
def test_a_step_that_is_not_finite_leaves_no_trace_on_any_rank(found, case):
    for rank in (found["2-0"], found["2-1"]):
        count, update = rank[case, "skipped"]
        assert count > 0
        assert relative_error(update, rank[case]) == 0
        assert rank["one bad reply"] == 0


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("free_bytes", [1e9, 1e6])
def test_a_snapshot_is_of_its_moment_and_keeps_what_bf16_rounds_away(llama, tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    words = "models.policy.dtype=bfloat16", f"{LEARNER}.zero=2"
    trainer, other = trainer_of(llama, *words), trainer_of(llama, *words)
    trainer.step(Batch("rl", random_groups(), lr=5e-7))
    write = take_snapshot(trainer.model, str(tmp_path), free_bytes=free_bytes)
    weights = weights_of(trainer)
    assert any(tmp_path.iterdir()) == (free_bytes < 1e9)
    assert relative_error(weights_of(other), weights) > 0
    trainer.step(Batch("rl", random_groups(), lr=1e-2))
    saved = write()
    restore_checkpoint(other.model, str(tmp_path), saved)
    assert relative_error(weights_of(other), weights) == 0

    with pytest.raises(DamagedCheckpoint, match=r"lacks.*weights.*model\.embed_tokens"):
        restore_checkpoint(other.model, str(tmp_path), saved.replace(parts=saved.parts[1:]))
    file = tmp_path / saved.parts[-1].file
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    with pytest.raises(DamagedCheckpoint, match=f"{file.name} does not match"):
        restore_checkpoint(other.model, str(tmp_path), saved)


if __name__ == "__main__":
    import peft  # noqa: F401 (once, not in each rank)
    import transformers.models.llama.modeling_llama  # noqa: F401

    for size in (2, 3, 1):
        fork_ranks(save_on_two if size == 2 else resume, size, Path(sys.argv[1]), Path(sys.argv[2]))

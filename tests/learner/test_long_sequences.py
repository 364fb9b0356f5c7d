"""Sequence parallelism on two and four real ranks, and tiled feed-forward blocks, against one plain worker."""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import random_groups, save, tiny_model
from raylrl.errors import UsageError
from raylrl.learner.snapshot import restore_checkpoint, take_snapshot
from raylrl.records import Batch, Example
from raylrl.store.checkpoints import SavedModel
from raylrl.training.preflight import check_models_can_train
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of, weights_of, with_targets
from tests.support.local import PLAIN_TASK, job_of
from tests.support.messages import lines_naming
from tests.support.models import leaky_model, miniature_of
from tests.support.ppo import ppo_trainer_of, with_rewards
from tests.support.ranks import fork_ranks, found_by_ranks

LEARNER = "models.policy.learner"
RELEASING = "{stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0, stage3_prefetch_bucket_size: 5000}"
LEANEST = ["zero=3", f"deepspeed.zero_optimization={RELEASING}", "gradient_checkpointing=true", "tiled_mlp=true"]
# What is learned: a family, and its settings.
WORK = {
    "grpo": ("Llama", ["kl.coef=0.5", "loss.entropy_coef=0.1"]),
    "gspo": ("Llama", ["loss.ratio=sequence_mean", "batch.passes=2", "loss.aggregate=sequence_mean"]),
    "lora": ("Llama", ["models.policy.lora.rank=4"]),
    "ppo": ("Llama", []),
    **{family: (family, []) for family in ("gpt-oss", "DeepSeek-V3", "Gemma 3")},
}
# The ranks, those that split a pack, what is learned, and the learner's other sizes.
CASES = [(ranks, 2, "grpo", [f"zero={stage}"]) for ranks, stage in product((2, 4), range(4))]
CASES += [(2, 2, work, LEANEST) for work in WORK] + [(2, 2, "ppo", ["zero=2", "tiled_mlp=true"])]
CASES += [(4, 2, "ppo", LEANEST), (4, 4, "grpo", ["zero=1"]), (4, 1, "lora", LEANEST)]
TRAJECTORIES = [
    Example(np.array([5, 6, 7, 8, *range(first, first + 23)]), 4, first / 50 - 1, observations=((7, 16), (19, 22)))
    for first in (10, 90, 91)
]
TRUNCATED = [
    example.with_arrays({"sampler_logprobs": np.full(example.trained_tokens, -5.5, np.float32)})
    for example in random_groups(temperature=0.7, min_tokens=2, top_k=300, top_p=0.9, repetition_penalty=1.2)
]
# In the last, one rank has no token that predicts a target, and another group has nothing to do.
BATCHES = [TRUNCATED, TRAJECTORIES, [Example(np.arange(3, 24), 19)]]


def learner_for(folder, work, sizes):
    family, words = WORK[work]
    words = [*words, *(f"{LEARNER}.{word}" for word in ["micro_batch_tokens=14", *sizes])]
    if work == "ppo":
        return ppo_trainer_of(folder / family, *words)
    trainer = trainer_of(folder / family, *SHOW_GRADIENTS, *words)
    trainer.reset_optimizer_and_reference()
    return trainer


def steps_of(trainer):
    found = []
    for examples in BATCHES:
        if trainer.settings.algo == "ppo":
            examples = with_targets(trainer, with_rewards([*examples, replace(TRAJECTORIES[0], advantage=2.0)]))
        found.append((trainer.step(Batch("rl", examples, lr=0)), gradients_seen(trainer)))
    return found


def next_update(trainer):
    before = weights_of(trainer)
    trainer.step(Batch("rl", random_groups(seed=3), lr=1e-3))
    return {name: tensor - before[name] for name, tensor in weights_of(trainer).items()}


def run_cases(folder, results):
    size, found = torch.distributed.get_world_size(), {}
    for number, (ranks, parts, work, sizes) in enumerate(CASES):
        if ranks == size:
            found[number] = steps_of(learner_for(folder, work, [f"sequence_parallel={parts}", *sizes]))
    if size == 1:
        found |= {work: steps_of(learner_for(folder, work, [])) for work in WORK}
    trainer = learner_for(folder, "grpo", [f"sequence_parallel={size}", "zero=3"])
    if size == 2:
        next_update(trainer)
        saved_by_rank = [None] * size
        torch.distributed.all_gather_object(saved_by_rank, take_snapshot(trainer.model, str(results / "saved"))())
        saved = SavedModel.merge_ranks(saved_by_rank)
        (results / f"saved-{torch.distributed.get_rank()}.json").write_text(saved.model_dump_json())
    else:
        saved = SavedModel.model_validate_json((results / "saved-0.json").read_text())
        restore_checkpoint(trainer.model, str(results / "saved"), saved, with_reference=True)
    return found | {"resumed": next_update(trainer)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in {family for family, _ in WORK.values()}:
        save(tiny_model() if family == "Llama" else miniature_of(family), folder / family)
    return found_by_ranks("tests.learner.test_long_sequences", folder, tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(CASES)))
def test_split_packs_give_one_workers_gradient_and_metrics(found, number):
    ranks, _, work, _ = CASES[number]
    for (metrics, gradients), (plain, expected) in zip(found[f"{ranks}-0"][number], found["1-0"][work], strict=True):
        error = relative_error(gradients, expected)
        print(f"relative error {error:.2g}")
        same = plain.keys() - {"tokens_computed", "expert_load_max", "experts_idle"}  # These follow the packing.
        assert error < 1e-5 and metrics.keys() == plain.keys()
        for key in same:
            assert metrics[key] == pytest.approx(plain[key], rel=1e-4, abs=1e-6), key


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_checkpoint_resumes_under_another_split(found, ranks):
    assert relative_error(found[f"{ranks}-0"]["resumed"], found["2-0"]["resumed"]) < 1e-4


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5-MoE", "gpt-oss"])
def test_tiling_keeps_the_gradient_and_saves_less(tmp_path, process_group, family):
    folder = save(miniature_of(family), tmp_path)
    gradients = []
    sizes = []

    def keep(tensor):
        sizes[-1] += 0 if isinstance(tensor._base, torch.nn.Parameter) else tensor.numel()
        return tensor

    for is_tiled in (False, True):
        trainer = trainer_of(
            folder, *SHOW_GRADIENTS, f"{LEARNER}.micro_batch_tokens=40", f"{LEARNER}.tiled_mlp={is_tiled}"
        )
        sizes.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.step(Batch("rl", random_groups(), lr=0))
        gradients.append(gradients_seen(trainer))
    assert relative_error(*gradients) < 1e-5 and sizes[1] < sizes[0]


def refusal(folder, *words):
    learner_words = [f"{LEARNER}.{word}" for word in words]
    with pytest.raises(UsageError) as caught:
        check_models_can_train(job_of(f"models.policy.path={folder}", *learner_words, task=PLAIN_TASK))
    return str(caught.value)


def test_what_cannot_be_split_is_refused_with_the_reason(llama, tmp_path, monkeypatch):
    assert lines_naming(refusal(llama, "sequence_parallel=2", "workers=3"), "workers", "multiple of sequence_parallel")
    assert lines_naming(refusal(llama, "sequence_parallel=3"), "4 attention heads", "2 key heads", "among 3")
    assert "recurrent layers" in refusal(save(miniature_of("Qwen3-Next"), tmp_path / "hybrid"), "sequence_parallel=2")
    leaky = save(leaky_model(monkeypatch), tmp_path / "leaky")
    for word in ("sequence_parallel=2", "tiled_mlp=true"):
        assert "plain transformers" in refusal(leaky, word)


if __name__ == "__main__":
    import peft  # noqa: F401 (once, not in each rank)

    for size in (2, 4, 1):
        fork_ranks(run_cases, size, Path(sys.argv[1]), Path(sys.argv[2]))

"""Two real ranks. One pair of processes runs every case, as starting them costs more than the cases do."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import random_groups, save, tiny_model
from raylrl.models.weights import without_vision_and_audio
from raylrl.records import Batch, Example
from tests.support.learner import (
    SHOW_GRADIENTS,
    gradients_of,
    gradients_seen,
    naive_gradients,
    relative_error,
    trainer_of,
    weights_of,
    with_targets,
)
from tests.support.models import miniature_of
from tests.support.ppo import Critic, naive_ppo, ppo_trainer_of, with_rewards
from tests.support.ranks import fork_ranks, found_by_ranks
from tests.support.reward_model import PAIRS, naive_preference_gradients, reward_trainer_of, save_classifier

pytestmark = pytest.mark.slow
LEARNER = "models.policy.learner"
CASES = {f"zero{stage}": [f"{LEARNER}.zero={stage}"] for stage in range(4)}
CASES |= {f"zero{stage}-offload": [f"{LEARNER}.zero={stage}", f"{LEARNER}.offload=true"] for stage in (1, 2, 3)}
# As for a large model: each tensor is released after its use, and gathered again ahead of the next.
RELEASING = "{stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0, stage3_prefetch_bucket_size: 5000}"
CASES["zero3-releasing"] = [f"{LEARNER}.zero=3", f"{LEARNER}.deepspeed.zero_optimization={RELEASING}"]
CASES["zero3-releasing-checkpointing"] = [*CASES["zero3-releasing"], f"{LEARNER}.gradient_checkpointing=true"]
# Steps follow each other with different numbers of micro-batches. With one sample, a rank has nothing to do.
BATCHES = {"nine": random_groups(), "five": random_groups((3, 2), seed=1), "one": random_groups((1,), seed=2)}


PPO_CASES = ["zero0", "zero2", "zero3-releasing"]
ROUTER = re.compile(r"\.(gate|shared_expert_gate|router)\.")
FAMILY_CASES = [("Qwen3-MoE", case) for case in ("zero0", "zero1", "zero2", "zero3-releasing")]
FAMILY_CASES += [("Qwen3.5-MoE", "zero3-releasing-checkpointing"), ("gpt-oss", "zero3-releasing")]
# In the second, each rank has two tokens, which reach at most four of a layer's eight experts.
FAMILY_BATCHES = {
    "five": BATCHES["five"],
    "short": [Example(np.array([first_id, 7, 9]), 1, first_id - 5.5) for first_id in (5, 6)],
}


def run_cases(folder, results):
    found = {}
    for case, words in CASES.items():
        trainer = trainer_of(folder, *SHOW_GRADIENTS, f"{LEARNER}.micro_batch_tokens=25", "kl.coef=0.5", *words)
        trainer.reset_optimizer_and_reference()
        for name, examples in BATCHES.items():
            metrics = trainer.step(Batch("rl", examples, lr=0))
            found[case, name] = gradients_seen(trainer), metrics
        trainer.step(Batch("rl", BATCHES["nine"], lr=1e-2))
        trainer.sequence_logprobs([3, 4, 5])
        with trainer.model.gathered(list(trainer.model.trained_shapes)) as tensors:
            found[case, "gathered"] = dict(zip(trainer.model.trained_shapes, map(torch.clone, tensors), strict=True))
        trainer.step(Batch("rl", BATCHES["five"], lr=0))
        found[case, "moved"] = gradients_seen(trainer), weights_of(trainer)
        found[case, "reference size"] = sum(tensor.numel() for tensor in trainer.model._reference)
    for stage in range(4):
        trainer = trainer_of(folder, *SHOW_GRADIENTS, f"{LEARNER}.zero={stage}", "models.policy.dtype=bfloat16")
        trainer.step(Batch("rl", BATCHES["nine"], lr=0))
        found[stage, "bf16"] = gradients_seen(trainer)
        trainer = trainer_of(folder, *SHOW_GRADIENTS, f"{LEARNER}.zero={stage}", "models.policy.max_grad_norm=0.01")
        trainer.step(Batch("rl", BATCHES["nine"], lr=0))
        found[stage, "clipped"] = gradients_seen(trainer)
    for stage in (2, 3):
        in_fp32 = "models.policy.dtype=bfloat16", f"{LEARNER}.deepspeed.communication_data_type=fp32"
        trainer = trainer_of(folder, *SHOW_GRADIENTS, f"{LEARNER}.zero={stage}", *in_fp32)
        trainer.step(Batch("rl", BATCHES["nine"], lr=0))
        found[stage, "reduced in fp32"] = gradients_seen(trainer)
    for case in PPO_CASES:
        trainer = ppo_trainer_of(folder, f"{LEARNER}.micro_batch_tokens=25", *CASES[case])
        for name, examples in BATCHES.items():
            targeted = with_targets(trainer, with_rewards(examples))
            trainer.step(Batch("rl", targeted, lr=0))
            found[case, "ppo", name] = gradients_seen(trainer), [example.advantage for example in targeted]
        trainer.step(Batch("sft", BATCHES["five"], lr=0))
        found[case, "ppo", "warm-up"] = gradients_seen(trainer)
        trainer = reward_trainer_of(results / "classifier", *CASES[case])
        found[case, "reward model"] = trainer.step(PAIRS, lr=0), gradients_of(trainer)
    for family, case in FAMILY_CASES:
        trainer = trainer_of(results / family, *SHOW_GRADIENTS, f"{LEARNER}.micro_batch_tokens=60", *CASES[case])
        for name, examples in FAMILY_BATCHES.items():
            metrics = trainer.step(Batch("rl", examples, lr=0))
            found[family, case, name] = gradients_seen(trainer), metrics
    return found | {"size when loaded": size_when_loaded(folder)}


def size_when_loaded(folder):
    from raylrl.learner import policy_model

    sizes, load_model = [], policy_model.load_model

    def load_and_measure(*arguments):
        model = load_model(*arguments)
        sizes.append(sum(tensor.numel() + tensor.ds_tensor.numel() for tensor in model.parameters()))
        return model

    policy_model.load_model = load_and_measure
    trainer_of(folder, f"{LEARNER}.zero=3")
    return sizes[0]


@pytest.fixture(scope="module")
def found(llama, tmp_path_factory):
    results = tmp_path_factory.mktemp("ranks")
    save_classifier(llama, results / "classifier")
    for family in dict(FAMILY_CASES):
        save(miniature_of(family), results / family)
    return found_by_ranks("tests.learner.test_zero", llama, results)["2-0"] | {"classifier": results / "classifier"}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("batch", BATCHES)
def test_two_ranks_give_the_plain_gradient_at_every_stage(found, case, batch):
    gradients, metrics = found[case, batch]
    expected = naive_gradients(tiny_model(), BATCHES[batch])
    assert relative_error(gradients, expected) < 1e-5
    assert metrics["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4)
    assert metrics["tokens_trained"] == sum(example.trained_tokens for example in BATCHES[batch])


@pytest.mark.parametrize(("family", "case"), FAMILY_CASES)
def test_mixtures_give_the_plain_gradient_with_frozen_routers_also_when_a_rank_misses_an_expert(found, family, case):
    model = without_vision_and_audio(miniature_of(family))
    for name, examples in FAMILY_BATCHES.items():
        gradients, metrics = found[family, case, name]
        expected = {key: tensor for key, tensor in naive_gradients(model, examples).items() if not ROUTER.search(key)}
        assert relative_error(gradients, expected) < 1e-4
    assert metrics["experts_idle"] > 0 and metrics["expert_load_max"] > 1


@pytest.mark.parametrize("case", CASES)
def test_the_sharded_reference_gives_the_plain_kl_gradient(found, case):
    gradients, weights = found[case, "moved"]
    moved = tiny_model()
    moved.load_state_dict(weights, strict=False)
    assert (
        relative_error(gradients, naive_gradients(moved, BATCHES["five"], reference=tiny_model(), kl_coef=0.5)) < 1e-5
    )
    assert relative_error(gradients, naive_gradients(moved, BATCHES["five"])) > 0.1


@pytest.mark.parametrize("case", CASES)
def test_the_weights_gathered_after_a_probe_are_the_updated_ones(found, case):
    assert relative_error(found[case, "gathered"], found[case, "moved"][1]) == 0


@pytest.mark.parametrize("case", PPO_CASES)
@pytest.mark.parametrize("batch", BATCHES)
def test_ppo_whitens_over_both_ranks_and_gives_the_plain_gradient(found, case, batch):
    gradients, advantages = found[case, "ppo", batch]
    expected, expected_advantages = naive_ppo(Critic(tiny_model()), with_rewards(BATCHES[batch]))
    assert relative_error(gradients, expected) < 1e-5
    assert advantages == pytest.approx(expected_advantages, abs=1e-5)


@pytest.mark.parametrize("case", PPO_CASES)
def test_a_warm_up_leaves_the_value_head_alone_and_has_its_own_clip(found, case):
    gradients = found[case, "ppo", "warm-up"]
    assert not gradients["value_head.weight"].any()
    assert torch.nn.utils.get_total_norm(gradients.values()).item() == pytest.approx(0.03, rel=1e-3)


@pytest.mark.parametrize("case", PPO_CASES)
def test_a_reward_model_on_two_ranks_gives_the_plain_gradient(found, case):
    metrics, gradients = found[case, "reward model"]
    loss, expected = naive_preference_gradients(found["classifier"])
    assert relative_error(gradients, expected) < 1e-5
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("stage", range(4))
def test_bf16_gradients_are_the_plain_ones_but_for_rounding(found, stage):
    assert 1e-4 < relative_error(found[stage, "bf16"], naive_gradients(tiny_model(), BATCHES["nine"])) < 0.05


@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_travel_in_bf16_at_the_cost_of_one_more_rounding(found, stage):
    assert 0 < relative_error(found[stage, "bf16"], found[stage, "reduced in fp32"]) < 2**-8


@pytest.mark.parametrize("stage", range(4))
def test_clipping_uses_the_norm_over_all_ranks(found, stage):
    expected = naive_gradients(tiny_model(), BATCHES["nine"])
    scale = 0.01 / torch.nn.utils.get_total_norm(expected.values())
    clipped = {name: gradient * scale for name, gradient in expected.items()}
    assert relative_error(found[stage, "clipped"], clipped) < 1e-4


def test_zero3_loads_the_policy_and_keeps_its_reference_in_shards(found):
    half = tiny_model().num_parameters() // 2
    assert found["size when loaded"] == found["zero3", "reference size"] == half


if __name__ == "__main__":
    import peft  # noqa: F401 (once, not in each rank)

    fork_ranks(run_cases, 2, Path(sys.argv[1]), Path(sys.argv[2]))

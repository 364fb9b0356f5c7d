import copy
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from deepspeed.comm.torch import build_shm_op

from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.config.models import ModelSettings
from raylrl.learner.policy_model import PolicyModel
from raylrl.records import Batch, Example
from tests.support.learner import (
    SHOW_GRADIENTS,
    gradients_seen,
    naive_gradients,
    relative_error,
    trainer_of,
    weights_of,
)
from tests.support.models import gap

pytestmark = pytest.mark.usefixtures("process_group")
PROBE = list(range(3, 20))


def as_sampled(model, examples, noise=0.0):
    rng = np.random.default_rng(0)
    exact = [naive_logprobs(model, example).detach().numpy() for example in examples]
    noisy = [(logprobs + rng.normal(0, noise, len(logprobs))).astype(np.float32) for logprobs in exact]
    return [
        example.with_arrays({"sampler_logprobs": logprobs}) for example, logprobs in zip(examples, noisy, strict=True)
    ]


def count_passes(trainer):
    passes = []
    trainer.model.module.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    return passes


@pytest.mark.parametrize("aggregate", ["token_mean", "sequence_mean", "sequence_sum"])
@pytest.mark.parametrize("budget", [1, 30, 1000])
def test_gradient_equals_plain_grpo_for_any_micro_batch_size(llama, aggregate, budget):
    model = tiny_model()
    examples = as_sampled(model, random_groups(), noise=1.0)
    examples[2] = replace(examples[2], advantage=0.0)
    words = f"loss.aggregate={aggregate}", f"models.policy.learner.micro_batch_tokens={budget}"
    trainer = trainer_of(llama, *SHOW_GRADIENTS, *words)
    trainer.step(Batch("rl", examples, lr=0))
    assert relative_error(gradients_seen(trainer), naive_gradients(model, examples, aggregate=aggregate)) < 1e-5


def test_sft_loss_is_the_cross_entropy_of_the_reply(llama):
    examples = [replace(example, advantage=1.0) for example in random_groups()]
    expected = -torch.cat([naive_logprobs(tiny_model(), example) for example in examples]).mean().item()
    assert trainer_of(llama).step(Batch("sft", examples, lr=0))["loss"] == pytest.approx(expected, rel=1e-5)


def test_updates_equal_plain_adamw_with_clipping_and_several_passes(llama):
    model, examples = tiny_model(), random_groups(sizes=(4, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    old = [naive_logprobs(model, example).detach() for example in examples]
    for half in [range(4), range(4, 8)] * 2:
        ratio = torch.cat([(naive_logprobs(model, examples[i]) - old[i]).exp() for i in half])
        advantage = torch.cat([torch.full_like(old[i], examples[i].advantage) for i in half])
        optimizer.zero_grad()
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    words = "batch.passes=2", "batch.minibatches=2", "loss.dual_clip=null", "models.policy.weight_decay=0.1"
    trainer = trainer_of(llama, *words)
    metrics = trainer.step(Batch("rl", examples, lr=3e-3))
    assert metrics["clip_fraction"] > 0.1 and metrics["grad_norm"] > 1
    assert relative_error(weights_of(trainer), dict(model.named_parameters())) < 1e-4


@pytest.mark.parametrize(
    ("words", "passes"),
    [((), [True]), (("kl.coef=0.1",), [False, True]), (("batch.passes=2",), [False, True, True])],
)
def test_needless_passes_are_skipped(llama, words, passes):
    trainer = trainer_of(llama, *words)
    trainer.reset_optimizer_and_reference()
    seen = count_passes(trainer)
    trainer.step(Batch("rl", random_groups(), lr=1e-3))
    assert seen == passes


def test_dropout_in_the_config_is_off(tmp_path):
    for kind, dropout in [("llama", {"attention_dropout": 0.5}), ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5})]:
        model = tiny_model(kind, **dropout)
        trainer = trainer_of(save(model, tmp_path / kind), "batch.passes=2")
        metrics = trainer.step(Batch("rl", as_sampled(model, random_groups()), lr=0))
        assert metrics["logprob_gap"] < 1e-5 and metrics["clip_fraction"] == 0


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_kl_is_anchored_to_the_policy_after_its_warm_up(llama, rank, zero):
    trainer = trainer_of(llama, "kl.coef=0.5", f"models.policy.lora.rank={rank}", f"models.policy.learner.zero={zero}")
    examples, original = random_groups(), trainer.sequence_logprobs(PROBE)
    trainer.step(Batch("sft", examples, lr=1e-2))
    trainer.reset_optimizer_and_reference()
    start = trainer.sequence_logprobs(PROBE)
    first, second = (trainer.step(Batch("rl", examples, lr=1e-2))["kl"] for _ in range(2))
    assert first == 0 and second > 1e-3 and gap(original, start) > 0.01
    with trainer.model.as_reference():
        assert trainer.sequence_logprobs(PROBE) == start


def test_kl_gradient_equals_the_plain_one(llama):
    reference, examples = tiny_model(), random_groups()
    trainer = trainer_of(llama, *SHOW_GRADIENTS, "kl.coef=0.5")
    trainer.reset_optimizer_and_reference()
    trainer.step(Batch("rl", examples, lr=1e-2))
    moved = copy.deepcopy(reference)
    moved.load_state_dict(weights_of(trainer), strict=False)
    examples[0] = replace(examples[0], advantage=0.0)
    trainer.step(Batch("rl", examples, lr=0))
    expected = naive_gradients(moved, examples, reference=reference, kl_coef=0.5)
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_rl_forgets_the_warm_ups_momentum(llama, zero):
    trainer = trainer_of(llama, f"models.policy.learner.zero={zero}")
    examples = random_groups()
    trainer.step(Batch("sft", examples, lr=1e-3))
    trainer.reset_optimizer_and_reference()
    before = weights_of(trainer)
    trainer.step(Batch("rl", [replace(example, advantage=0.0) for example in examples], lr=1e-3))
    assert relative_error(weights_of(trainer), before) == 0


@pytest.mark.parametrize("zero", [0, 2])
def test_a_thousand_tiny_updates_add_up_in_bf16(tmp_path, zero):
    folder = save(tiny_model(num_hidden_layers=0), tmp_path)
    trainer = trainer_of(folder, "models.policy.dtype=bfloat16", f"models.policy.learner.zero={zero}")
    tree = trainer.model.module.pack_examples([Example(np.array([5, 6]), 1)])
    before = weights_of(trainer)["model.norm.weight"]
    for _ in range(1000):
        trainer.model.accumulate_gradient(trainer.model.predict(tree)[0].sum())
        trainer.model.optimizer_step(5e-7)
    # These weights start at 1, where bf16's spacing is 4e-3. Adam moves each by the rate at every step.
    assert (weights_of(trainer)["model.norm.weight"] - before).abs().median() == pytest.approx(5e-4, rel=0.1)


@pytest.mark.parametrize(
    ("zero", "offload"), [(0, False), (1, False), (2, False), (3, False), (1, True), (2, True), (3, True)]
)
def test_bf16_gradients_accumulate_in_fp32(tmp_path, zero, offload):
    words = (
        "models.policy.dtype=bfloat16",
        f"models.policy.learner.zero={zero}",
        f"models.policy.learner.offload={offload}",
    )
    trainer = trainer_of(save(tiny_model(num_hidden_layers=0), tmp_path), *SHOW_GRADIENTS, *words)
    tree = trainer.model.module.pack_examples([Example(np.array([5, 6]), 1)])
    seen = []
    for scales in ([1], [1] + [2**-10] * 32):  # In bf16, adding 2^-10 of a number to it changes nothing.
        for scale in scales:
            trainer.model.accumulate_gradient(scale * trainer.model.predict(tree)[0].sum())
        trainer.model.optimizer_step(0)
        seen.append(gradients_seen(trainer))
    assert relative_error(seen[1], {name: gradient * (1 + 2**-5) for name, gradient in seen[0].items()}) < 1e-5


def test_lora_training_and_syncs_leave_the_bf16_base_bit_identical(llama):
    trainer = trainer_of(llama, "models.policy.dtype=bfloat16", "models.policy.lora.rank=4", "kl.coef=0.1")
    frozen = {name: tensor for name, tensor in trainer.model.module.named_parameters() if not tensor.requires_grad}
    before, start = copy.deepcopy(frozen), trainer.sequence_logprobs(PROBE)
    trainer.reset_optimizer_and_reference()
    for sync in range(100):
        if sync % 25 == 0:
            trainer.step(Batch("rl", random_groups(sizes=[2]), lr=1e-2))
        with trainer.model.gathered(list(trainer.model.trained_shapes)) as tensors:
            assert all(map(torch.equal, tensors, (tensor.bfloat16() for tensor in weights_of(trainer).values())))
    assert {tensor.dtype for tensor in weights_of(trainer).values()} == {torch.float32}
    assert all(tensor.dtype == torch.bfloat16 and torch.equal(tensor, before[name]) for name, tensor in frozen.items())
    assert gap(trainer.sequence_logprobs(PROBE), start) > 0.1


def test_zero3_keeps_its_prefetch_trace_through_reference_passes_and_probes(llama):
    trainer = trainer_of(llama, "models.policy.learner.zero=3", "kl.coef=0.1")
    coordinator = trainer.model.engine.optimizer.parameter_offload.get_param_coordinator()
    kept = []
    trainer.reset_optimizer_and_reference()
    for _ in range(5):
        trainer.sequence_logprobs(PROBE)
        trainer.step(Batch("rl", random_groups(sizes=[2]), lr=1e-3))
        kept.append(coordinator.is_complete_trace())
    assert kept[1:] == [True] * 4


def test_deepspeed_is_told_the_index_of_the_workers_own_gpu(llama, monkeypatch):
    def stop(backend):
        raise InterruptedError(os.environ["LOCAL_RANK"])

    monkeypatch.setenv("LOCAL_RANK", "2")  # Of the workers on GPUs 8, 9 and 10, which Ray lists as "10,8,9".
    monkeypatch.setattr("deepspeed.init_distributed", stop)
    with pytest.raises(InterruptedError, match="0"):
        PolicyModel(llama, ModelSettings(), [], torch.device("cuda:0"))


def test_deepspeed_compiles_no_op(llama):
    trainer_of(llama)
    assert build_shm_op() is None

"""A learner's first worker makes steps at a published model's widths. Any fall-back from a fast path is an error."""

import pytest

from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import sized_roles_of_run
from raylrl.sizing.runtime import runtime_overhead_bytes
from tests.cuda.learner import try_learner
from tests.cuda.stand_in.ledger import GB
from tests.cuda.stand_in.machine import A100, H100, RTX_4090
from tests.sizing.shapes import one_policy

FULL_PACKS = [(8, 4, 1000, 500), (3, 4, 4000, 1000)]  # Groups, their size, and the tokens in a prompt and in a reply.
LORA, ALL_WEIGHTS = "lora.rank=16", "lora.rank=0"
SPLIT = "learner.zero=3 learner.workers=4 learner.sequence_parallel=2 learner.tiled_mlp=true"
CASES = {
    "soft caps": (RTX_4090, "gemma-2", f"{LORA} learner.gradient_checkpointing=true"),
    "sinks": (H100, "gpt-oss", LORA),
    "a mixture under ZeRO 3": (A100, "30B-A3B", f"{ALL_WEIGHTS} learner.zero=3 learner.workers=4"),
    "int4": (RTX_4090, "7B", f"{LORA} quantization=int4 learner.gradient_checkpointing=true"),
    "sequence parallelism": (A100, "7B", f"{ALL_WEIGHTS} {SPLIT} learner.offload_activations=true"),
}


def learner_of(folder, words):
    job = one_policy(folder, "/kl.coef=0.01", "/batch.group_size=4", *words.split())
    return job.settings, sized_roles_of_run(job)[0]


@pytest.mark.parametrize("case", CASES)
def test_it_keeps_its_fast_paths_and_stays_within_its_estimate(machine_with, models, case):
    card, model, words = CASES[case]
    settings, role = learner_of(models.two_layers(model), words)
    machine = machine_with(card)
    trial = machine.call(try_learner, settings, FULL_PACKS)
    assert machine.ledger.total("kernels"), "The learner has launched nothing on its card."
    assert trial.peak_gb <= peak_memory_per_rank(role).total_gb


@pytest.mark.parametrize("case", ["soft caps", "sequence parallelism"])
def test_it_replays_truncated_sampling_within_its_estimate(machine_with, models, case):
    card, model, words = CASES[case]
    settings, role = learner_of(models.two_layers(model), words)
    sampling = {"top_p": 0.9, "repetition_penalty": 1.1}
    trial = machine_with(card).call(try_learner, settings, FULL_PACKS[1:], sampling)
    assert trial.peak_gb <= peak_memory_per_rank(role).total_gb


def test_a_hybrid_uses_its_own_kernels_in_both_passes(machine_with, models):
    settings, role = learner_of(models.changed("qwen3.5", num_hidden_layers=4), LORA)
    trial = machine_with(H100).call(try_learner, settings, FULL_PACKS)
    assert any("gated_delta_rule_fwd" in name for name in trial.triton_kernels), trial.triton_kernels
    assert any("gated_delta_rule_bwd" in name for name in trial.triton_kernels), trial.triton_kernels
    assert trial.peak_gb <= peak_memory_per_rank(role).total_gb


def test_a_sleeping_zero_3_learner_keeps_only_what_the_plan_allows(machine_with, models):
    words = "learner.zero=3 learner.workers=8 learner.gradient_checkpointing=true learner.compile=false /colocate=true"
    settings, role = learner_of(models.whole("7B"), words)
    trial = machine_with(H100).call(try_learner, settings, [(16, 4, 1000, 1000)] * 2)
    assert 0 < trial.asleep_gb <= runtime_overhead_bytes(role) / GB


def test_a_worker_cannot_reserve_more_than_its_limit(machine_with, models):
    settings, _ = learner_of(models.two_layers("1.5B"), f"{LORA} learner.compile=false learner.max_gpu_memory_gb=2")
    machine = machine_with(H100)
    with pytest.raises(AssertionError, match=r"OutOfMemoryError.*2\.00 GiB allowed"):
        machine.call(try_learner, settings, FULL_PACKS)
    assert machine.ledger.fullest_card_gb() < 3

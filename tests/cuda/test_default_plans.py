"""Each role of Learn2Ask's default plans, alone and under a heavy load, reserves no more than the plan gives it."""

import pytest

from raylrl.sizing.memory import GPU_RUNTIME_GB, GPU_VLLM_RUNTIME_GB
from tests.cuda.engine import try_engine
from tests.cuda.learner import try_learner
from tests.cuda.plans import default_words, planned
from tests.cuda.stand_in.machine import H100, RTX_4090

MACHINES = [
    pytest.param(RTX_4090, 1, id="1 x 24"),
    pytest.param(H100, 1, id="1 x 80"),
    pytest.param(H100, 8, id="8 x 80"),
]


@pytest.mark.parametrize(("card", "count"), MACHINES)
def test_the_learner_over_packs_of_varying_length(machine_with, models, card, count):
    machine = machine_with(card, count)
    settings, allowed_gb = planned(default_words(machine, models.whole))
    policy, groups = settings.models["policy"], 12 * settings.models["policy"].learner.workers
    reply_tokens = policy.sampling.max_tokens
    longest_prompt = policy.max_model_len - reply_tokens
    prompt_lengths = [longest_prompt // 8, longest_prompt // 3, longest_prompt]
    batches = [(groups, settings.batch.group_size, tokens, reply_tokens) for tokens in prompt_lengths]

    trial = machine.call(try_learner, settings, batches)
    print(f"It reserves {trial.peak_gb:.1f} GB, and {trial.asleep_gb:.1f} asleep, in {trial.micro_batches} packs.")
    assert sum(trial.micro_batches) >= 5
    assert trial.peak_gb <= allowed_gb["policy learner"]
    assert trial.asleep_gb <= GPU_RUNTIME_GB


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["policy", "judge"])
@pytest.mark.parametrize(("card", "count"), MACHINES)
def test_an_engine_with_a_steps_prompts_at_once(machine_with, models, card, count, name):
    machine = machine_with(card, count)
    settings, allowed_gb = planned(default_words(machine, models.whole))

    trial = machine.call(try_engine, settings, name, prompts=settings.batch.prompts)
    peaks_gb = machine.ledger.peak_gb_by_card(f"{name} engines")
    print(f"It reserves {peaks_gb} GB, and {trial.asleep_gb:.1f} asleep.")
    assert len(peaks_gb) == settings.models[name].tensor_parallel
    assert max(peaks_gb.values()) <= allowed_gb[f"{name} engines"]
    assert trial.asleep_gb <= GPU_VLLM_RUNTIME_GB

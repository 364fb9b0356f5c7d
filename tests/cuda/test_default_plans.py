"""Each role of Learn2Ask's default plans, alone and under a heavy load, reserves no more than the plan gives it."""

import pytest

from raylrl.sizing.runtime import GPU_RUNTIME_GB, GPU_VLLM_RUNTIME_GB
from tests.cuda.engine import try_engine
from tests.cuda.learner import try_learner
from tests.cuda.plans import default_words, planned
from tests.cuda.stand_in.machine import H100, RTX_4090

MACHINES = [
    pytest.param(RTX_4090, 1, id="1 x 24"),
    pytest.param(H100, 1, id="1 x 80"),
    pytest.param(H100, 8, id="8 x 80"),
]


def growing_packs(settings):
    """Each step gives a worker one pack that is a little longer than the last, so no freed block is large enough."""
    learner = settings.models["policy"].learner
    group_size = settings.batch.group_size
    group_tokens = 0.75 * 100 + group_size * 0.6 * 20  # The mean for prompts of up to 100 tokens and replies of 20.
    groups_in_full_packs = learner.workers * learner.micro_batch_tokens / group_tokens
    return [(round(share * groups_in_full_packs), group_size, 100, 20) for share in (0.6, 0.7, 0.8, 0.9, 0.97)]


def longest_sequences(settings):
    policy = settings.models["policy"]
    reply_tokens = policy.sampling.max_tokens
    return 12 * policy.learner.workers, settings.batch.group_size, policy.max_model_len - reply_tokens, reply_tokens


@pytest.mark.parametrize(("card", "count"), MACHINES)
def test_the_learner_over_packs_of_varying_length(machine_with, models, card, count):
    machine = machine_with(card, count)
    settings, allowed_gb = planned(default_words(machine, models.whole))
    batches = [*growing_packs(settings), longest_sequences(settings)]

    trial = machine.call(try_learner, settings, batches)
    print(f"It reserves {trial.peak_gb:.1f} GB, and {trial.asleep_gb} asleep, in {trial.micro_batches} packs.")
    assert trial.peak_gb <= allowed_gb["policy learner"]
    if settings.colocate:
        assert 0 < trial.asleep_gb <= GPU_RUNTIME_GB


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["policy", "judge"])
@pytest.mark.parametrize(("card", "count"), MACHINES)
def test_an_engine_with_a_steps_prompts_at_once(machine_with, models, card, count, name):
    machine = machine_with(card, count)
    settings, allowed_gb = planned(default_words(machine, models.whole))

    trial = machine.call(try_engine, settings, name, prompts=settings.batch.prompts)
    peaks_gb = machine.ledger.peak_gb_by_card(f"{name} engines")
    print(f"It reserves {peaks_gb} GB, and {trial.asleep_gb} asleep.")
    assert len(peaks_gb) == settings.models[name].tensor_parallel
    assert max(peaks_gb.values()) <= allowed_gb[f"{name} engines"]
    if settings.colocate:
        assert 0 < trial.asleep_gb <= GPU_VLLM_RUNTIME_GB

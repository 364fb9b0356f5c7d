import re
from dataclasses import replace

import pytest

from raylrl.cluster.resources import run_resources, total_gpus
from raylrl.commands.arguments import load_job
from raylrl.errors import UsageError
from raylrl.sizing.fitting import fit_to_gpus, plan_for
from raylrl.sizing.memory import estimate_of
from tests.sizing.shapes import on, one_policy, own_models, with_reward_model


def plan_on(job, gpus, gb=80, colocate="auto", host_gb=1024):
    return plan_for(on(job, gpus, gb, host_memory_gb=host_gb).changed({"colocate": colocate}))


def learn2ask(folders):
    return load_job(own_models(folders, "task=learn2ask", "profile=paper"), lambda: 0)


@pytest.mark.parametrize(
    ("model", "profile", "tokens", "gpus", "gb"),
    [
        ("Qwen/Qwen3-1.7B", "paper", 8192, 1, 80),
        ("Qwen/Qwen3-8B", "gpu", 8192, 1, 24),
        ("Qwen/Qwen3-8B", "paper", 32768, 8, 80),
        ("30B-A3B", "paper", 8192, 16, 80),
        (None, None, None, 4, 80),
    ],
)
def test_the_usual_jobs_get_a_plan_with_no_size_set(folders, model, profile, tokens, gpus, gb):
    words = (f"max_model_len={tokens}", f"sampling.max_tokens={tokens - 1024}") if model else ()
    job = one_policy(folders[model], *words, profile=profile) if model else learn2ask(folders)
    for colocate in ("auto", True):
        print("\n".join((plan := plan_on(job, gpus, gb, colocate)).table()))
        assert total_gpus(run_resources(job.changed(plan.changes))) == pytest.approx(gpus, abs=0.01)
        assert bool(plan.roles[0].model.lora.rank) == (profile == "gpu")
        kept = replace(job.changed(plan.changes), pinned=plan.changes["models"])  # As from the run's config.yaml.
        assert kept.changed(plan_on(kept, gpus, gb, plan.colocate).changes).settings == kept.settings
    for role in plan.roles:  # In turns, each has every card, beside at least a GB for each that sleeps.
        taken = role.model.gpu_memory_utilization * gb if role.is_vllm else estimate_of(role).gb
        assert role.processes * role.width == gpus and taken + len(plan.roles) - 1 <= 0.95 * gb


def test_auto_takes_the_faster_plan_and_says_why(folders):
    small = one_policy(folders["Qwen/Qwen3-0.6B"], "sampling.max_tokens=64", profile="gpu")
    chosen = set()
    for job, gpus in ((small, 2), (learn2ask(folders), 4)):
        auto, *each = (plan_on(job, gpus, colocate=it) for it in ("auto", False, True))
        faster, slower = sorted(each, key=lambda it: it.step.seconds)
        assert auto.changes == faster.changes and f"take {slower.step.seconds:.0f} s" in "".join(auto.table())
        chosen.add(auto.colocate)
    assert chosen == {False, True}
    assert not plan_on(learn2ask(folders), 4, host_gb=None).colocate  # Sleeping roles might not find room.


def test_auto_keeps_counts_that_the_user_set_unless_only_turns_fit_them(folders):
    job = one_policy(folders["7B"], "learner.workers=4")
    assert "do not take turns: models.policy.learner.workers is set" in "".join(plan_on(job, 8).table())
    assert "take turns, as they do not fit side by side" in "".join(plan_on(job, 4).table())


def test_the_estimate_is_the_stated_arithmetic_and_reaches_the_run(folders):
    job = one_policy(folders["Qwen/Qwen3-8B"], "lora.rank=16", "sampling.max_tokens=1000", "/staleness=0")
    size = job.settings.batch.group_size
    learning = 8 * 8.2e9 * 64 * (500 + size * 250) / 400e12
    sampling = max(2 * 8.2e9 * 64 * (500 + 4 * size * 250) / 400e12, 1000 * 2 * 8.2e9 / 2e12)
    planned = fit_to_gpus(on(job, 2).changed({"colocate": False, "cluster": {"gpu_memory_gb": 80}}))
    assert planned.estimated_step_s == pytest.approx(learning + sampling, rel=0.02)


def test_further_engines_get_gpus_of_their_own_and_a_reward_model_takes_turns_too(folders):
    job = one_policy(folders["1.5B"], "learner.workers=2", "replicas=3")
    cards, engines, _ = run_resources(job.changed(plan_on(job, 4, colocate=True).changes))
    assert (cards.count, cards.gpus, engines.count, engines.gpus) == (2, 1, 1, 1)
    job = with_reward_model(folders, "1.5B")
    assert total_gpus(run_resources(job.changed(plan_on(job, 2, colocate=True).changes))) == 2


@pytest.mark.parametrize(
    ("words", "host_gb", "cause"),
    [
        (["gpus=0.5"], 1024, "whole GPUs. Unset models.policy.gpus"),
        (["accelerator=H100"], 1024, "same accelerator and labels"),
        (["learner.workers=3", "tensor_parallel=2", "replicas=4"], 1024, "need 10 GPUs, and there are 8"),
        ([], 64, r"sleep in [\d.]+ GB of a node's host memory"),
    ],
)
def test_turns_that_cannot_be_had_are_refused_with_the_cause(folders, words, host_gb, cause):
    with pytest.raises(UsageError) as raised:
        plan_on(one_policy(folders["1.5B" if words else "7B"], *words), 8, colocate=True, host_gb=host_gb)
    assert re.search(cause, str(raised.value))

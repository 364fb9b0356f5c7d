from dataclasses import replace

import pytest

from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.errors import UsageError
from raylrl.sizing.capacity import kv_cache_gb
from raylrl.sizing.fitting import fit_to_gpus, plan_for
from raylrl.sizing.memory import peak_memory_per_rank
from tests.sizing.shapes import assert_names, filled_gb, numbers_in, on, one_policy, own_models, with_reward_model


def plan_on(job, gpus, gb=80, colocate="auto", host_gb=1024):
    return plan_for(on(job, gpus, gb, host_memory_gb=host_gb).with_settings({"colocate": colocate}))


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
    if model:
        words = f"max_model_len={tokens}", f"sampling.max_tokens={tokens - 1024}"
        job = one_policy(folders[model], *words, profile=profile)
    else:
        job = learn2ask(folders)
    for colocate in ("auto", True):
        plan = plan_on(job, gpus, gb, colocate)
        print("\n".join(plan.table_lines()))
        assert total_gpus(training_run_resources(job.with_settings(plan.planned_settings))) == pytest.approx(
            gpus, abs=0.01
        )
        assert bool(plan.roles[0].model_settings.lora.rank) == (profile == "gpu")
        kept = replace(
            job.with_settings(plan.planned_settings), pinned_settings_by_model=plan.planned_settings["models"]
        )  # As from the run's config.yaml.
        assert kept.with_settings(plan_on(kept, gpus, gb, plan.colocate).planned_settings).settings == kept.settings
    for role in plan.roles:  # In turns, each has every GPU, beside at least a GB for each that sleeps.
        taken = filled_gb(role, gb) if role.is_vllm else peak_memory_per_rank(role).total_gb
        assert role.workers_or_replicas * role.tensor_parallel == gpus and taken + len(plan.roles) - 1 <= 0.95 * gb


def test_auto_takes_the_faster_plan_and_says_why(folders):
    small = one_policy(folders["Qwen/Qwen3-0.6B"], "sampling.max_tokens=64", profile="gpu")
    chosen = set()
    for job, gpus in ((small, 2), (learn2ask(folders), 4)):
        auto = plan_on(job, gpus, colocate="auto")
        side_by_side = plan_on(job, gpus, colocate=False)
        in_turns = plan_on(job, gpus, colocate=True)
        faster, slower = sorted([side_by_side, in_turns], key=lambda plan: plan.step_time.likely_s)
        assert auto.planned_settings == faster.planned_settings
        for seconds in (slower.step_time.likely_s, slower.step_time.with_longest_replies_s):
            assert pytest.approx(seconds, rel=0.05) in numbers_in(auto.layout_reason)
        assert auto.layout_reason in "".join(auto.table_lines())
        chosen.add(auto.colocate)
    assert chosen == {False, True}
    assert not plan_on(learn2ask(folders), 4, host_gb=None).colocate  # Sleeping roles might not find room.


def test_auto_keeps_counts_that_the_user_set_unless_only_turns_fit_them(folders):
    job = one_policy(folders["7B"], "learner.workers=4")
    with_spare_gpus = plan_on(job, 8)
    assert not with_spare_gpus.colocate
    assert_names("".join(with_spare_gpus.table_lines()), "turns", "models.policy.learner.workers")
    without_spare_gpus = plan_on(job, 4)
    assert without_spare_gpus.colocate
    assert_names("".join(without_spare_gpus.table_lines()), "turns", "not fit")


@pytest.mark.parametrize(("model", "gb"), [("1.5B", 22.5), ("Qwen/Qwen3-1.7B", 22.5), ("Qwen/Qwen3-1.7B", 48)])
def test_auto_takes_turns_where_side_by_side_would_starve_the_cache(folders, model, gb):
    job = one_policy(folders[model], "lora.rank=0", profile="gpu")

    def engines_cache_gb(plan):
        return kv_cache_gb(plan.roles[1], plan.capacities["policy engines"])

    assert engines_cache_gb(plan_on(job, 1, gb, colocate=False)) < 2
    auto = plan_on(job, 1, gb)
    assert engines_cache_gb(auto) > 10 and auto.colocate


def test_the_estimate_matches_a_step_worked_out_by_hand_and_reaches_the_run(folders):
    sizes = "learner.gradient_checkpointing=true", "lora.rank=16", "sampling.max_tokens=1000"
    job = one_policy(folders["Qwen/Qwen3-8B"], *sizes, "/staleness=0", "/kl.coef=0", "/batch.group_size=4")
    # An H100 is taken to reach 396 TFLOP/s and 2.0 TB/s. The model has 8.2 billion weights, and the batch has 64
    # prompts of 500 tokens, with four replies of 250 tokens to each.
    learning_s = 11.94  # 96,000 tokens, at 6 FLOPs a weight: forward, forward again, and backward past frozen weights.
    prefill_s = 1.33  # 32,000 tokens, at 2 FLOPs a weight.
    # All 256 replies are in the batch for 250 rounds. A round has 10.6 ms of arithmetic, reads 23.6 GB of cache in
    # 11.7 ms, and has 6.9 ms of latencies.
    decoding_s = 7.32
    tail_s = 7.53  # The longest reply goes on for 750 rounds, each reading 16.6 GB in 8.2 ms, with 1.8 ms of latencies.
    sync_s = 0.39  # 0.3 s of calls, and an adapter of 88 MB at 1 GB/s.
    expected = learning_s + prefill_s + decoding_s + tail_s + sync_s
    assert fit_to_gpus(on(job, 2)).estimated_step_s == pytest.approx(expected, rel=0.02)


def test_further_engines_get_gpus_of_their_own_and_a_reward_model_takes_turns_too(folders):
    job = one_policy(folders["1.5B"], "learner.workers=2", "replicas=3")
    holders, engines, _ = training_run_resources(job.with_settings(plan_on(job, 4, colocate=True).planned_settings))
    assert (holders.process_count, holders.gpus_per_process) == (2, 1)
    assert (engines.process_count, engines.gpus_per_process) == (1, 1)
    job = with_reward_model(folders, "1.5B")
    assert total_gpus(training_run_resources(job.with_settings(plan_on(job, 2, colocate=True).planned_settings))) == 2


@pytest.mark.parametrize(
    ("words", "host_gb", "facts", "numbers"),
    [
        (["gpus=0.5"], 1024, ["whole GPUs", "models.policy.gpus"], []),
        (["accelerator=H100"], 1024, ["models.policy.learner", "accelerator", "labels"], []),
        (["learner.workers=3", "tensor_parallel=2", "replicas=4"], 1024, ["GPUs", "replicas"], [10, 8]),
        ([], 64, ["host memory", "colocate=false"], [57.6]),
    ],
)
def test_turns_that_cannot_be_had_are_refused_with_the_cause(folders, words, host_gb, facts, numbers):
    model = "1.5B" if words else "7B"
    with pytest.raises(UsageError) as raised:
        plan_on(one_policy(folders[model], *words), 8, colocate=True, host_gb=host_gb)
    assert_names(str(raised.value), *facts)
    assert set(numbers) <= set(numbers_in(str(raised.value)))


def test_an_engine_that_is_wider_than_a_node_is_refused_for_that(folders):
    job = on(one_policy(folders["Qwen/Qwen3-32B"], "tensor_parallel=16"), 32).with_settings({"colocate": True})
    with pytest.raises(UsageError) as raised:
        plan_for(job)
    assert_names(str(raised.value), "policy engines", "node")
    assert {16, 8} <= set(numbers_in(str(raised.value)))  # The GPUs of a replica, and those of a node.

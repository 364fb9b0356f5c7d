from functools import cache

import pytest
import yaml

from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.config.overrides import deep_merge
from raylrl.errors import UsageError
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import sized_roles_of_run
from raylrl.sync.broadcast import BroadcastTransport
from tests.sizing.shapes import (
    GB,
    HARDWARE,
    QWEN3_POLICIES,
    TASKS,
    assert_names,
    assert_states_shortfall,
    filled_gb,
    numbers_in,
    on,
    one_policy,
    own_models,
    two_policies,
    with_reward_model,
)
from tests.support.local import PLAIN_TASK, job_of
from tests.support.processes import ROOT

SIZES = {
    "gpus",
    "replicas",
    "tensor_parallel",
    "gpu_memory_utilization",
    "max_gpu_memory_gb",
    "engine_kwargs",
    "learner",
}


def can_broadcast(model):
    return BroadcastTransport.can_reach_engine(model, is_on_learner_gpu=False)


def vllm_roles(job):
    return [role for role in sized_roles_of_run(job) if role.is_vllm]


def planned(job, gpus, gpu_memory_gb=80, **cluster):
    """The job under its plan, which must fit, keep what is pinned, and change nothing but sizes."""
    job = on(job, gpus, gpu_memory_gb, **cluster)
    changes = plan_for(job).planned_settings
    planned_job = job.with_settings(changes)
    assert all(model_changes.keys() <= SIZES for model_changes in changes["models"].values())
    assert deep_merge(changes["models"], job.pinned_settings_by_model) == deep_merge(
        job.pinned_settings_by_model, changes["models"]
    )
    assert total_gpus(training_run_resources(planned_job)) <= gpus
    assert all(gb <= 0.95 * gpu_memory_gb + 1e-6 for gb in loads(planned_job, gpu_memory_gb))
    for role in vllm_roles(planned_job):
        layer = role.shape.widest_attention_layer
        one_sequence = 2 * role.shape.layers * max(layer.key_heads // role.tensor_parallel, 1) * layer.head_dim * 2
        parts = peak_memory_per_rank(role).gb_by_part
        rest = filled_gb(role, gpu_memory_gb) - sum(parts.values()) + parts["cache"]
        assert (
            role.model_settings.engine_kwargs.get("kv_cache_memory_bytes") or rest * GB
        ) > one_sequence * role.max_sequence_tokens
    return planned_job


def loads(job, gpu_memory_gb):
    """The GB on each GPU that a role has to itself, and on the one that the others share."""
    whole = []
    shared = {}
    for role in sized_roles_of_run(job):
        if not role.gpus_per_rank:
            continue
        is_filling = role.is_vllm and not role.model_settings.engine_kwargs.get("kv_cache_memory_bytes")
        gb = filled_gb(role, gpu_memory_gb) if is_filling else peak_memory_per_rank(role).total_gb
        if role.gpus_per_rank == 1:
            whole.append(gb)
        else:  # A reward model's learner and scorer take turns.
            place = str(role) if role.is_policy else role.model_name
            shared[place] = max(shared.get(place, 0), gb * role.workers_or_replicas)
    if shared:
        return [*whole, sum(shared.values())]
    return whole


def models_of(*arguments, **cluster):
    return planned(*arguments, **cluster).settings.models


def with_judge(folders, policy, judge, *words, profile="paper"):
    return one_policy(folders[policy], f"/models.judge.path={folders[judge]}", *words, profile=profile)


def refusal(job, gpus, gpu_memory_gb=80, **cluster):
    with pytest.raises(UsageError) as raised:
        plan_for(on(job, gpus, gpu_memory_gb, **cluster))
    return str(raised.value)


@pytest.fixture(scope="module")
def own(folders):
    return cache(lambda *words: load_job(own_models(folders, *words), lambda: 0))


def cases(own, case):
    """Returns (job, GPUs, GB a GPU) for each hardware. `case` is a task with its own models, or a policy for gsm8k."""
    words = [f"task={case}"] if case in TASKS else ["task=gsm8k", f"models.policy.path={case}"]
    jobs_on_hardware = []
    for gpus, gb in HARDWARE:
        profile = "gpu" if gpus < 8 else "paper"
        jobs_on_hardware.append((own(*words, f"profile={profile}"), gpus, gb))
    return jobs_on_hardware


def test_the_shapes_are_the_published_models(folders):
    billions = {"Qwen/Qwen3-0.6B": 0.6, "Qwen/Qwen3-8B": 8.2, "Qwen/Qwen3-32B": 32.8}
    job = one_policy(folders["7B"])
    for name, size in billions.items():
        learner = sized_roles_of_run(job.with_model_settings("policy", path=str(folders[name])))[0]
        assert round(learner.shape.parameters / 1e9, 1) == size


@pytest.mark.parametrize("case", [*TASKS, *QWEN3_POLICIES])
def test_every_model_gets_a_plan_that_uses_its_gpus_or_a_refusal_that_names_a_setting(own, case):
    too_large = {
        ("Qwen/Qwen3-32B", 1, 24): ["policy learner"],
        ("Qwen/Qwen3-8B", 1, 24): ["share", "policy learner", "policy engines"],
        ("Qwen/Qwen3-32B", 1, 80): ["share", "policy learner", "policy engines"],
    }
    # Steps of one row, or of eight replies, cannot occupy 64 GPUs.
    occupied = {("tldr", 64): 10, ("arxiv", 64): 10, ("text2chart", 64): 34}
    for job, gpus, gb in cases(own, case):
        if (case, gpus, gb) in too_large:
            message = refusal(job, gpus, gb)
            assert_names(message, *too_large[case, gpus, gb], "models.policy.max_model_len")
            assert_states_shortfall(message, allowed=0.95 * gb)
            continue
        planned_job = planned(job, gpus, gb)
        assert total_gpus(training_run_resources(planned_job)) == pytest.approx(
            occupied.get((case, gpus), gpus), abs=0.01
        )
        engines = vllm_roles(planned_job)
        if gpus == 1:
            assert loads(planned_job, gb)[0] >= 0.84 * gb
        else:
            assert all(round(filled_gb(role, gb) / gb, 2) >= 0.85 for role in engines)
            assert all(role.model_settings.sequences_at_once >= 128 for role in engines)
            policies = [planned_job.settings.models[name] for name in job.task.policies]
            assert all(can_broadcast(policy) or policy.lora.rank for policy in policies)


@pytest.mark.parametrize("task", TASKS)
def test_each_gpu_profile_fits_a_gpu_that_is_sold_as_24_gb(own, task):
    job = own(f"task={task}", "profile=gpu")
    models = models_of(job, 1, 22.49, host_memory_gb=16)  # As nvidia-smi reports an L4.
    assert not any(can_broadcast(models[name]) or models[name].learner.offload for name in job.task.policies)


@pytest.mark.vllm
@pytest.mark.parametrize("case", [*TASKS, *QWEN3_POLICIES])
def test_vllm_accepts_the_planned_arguments(own, case, monkeypatch):
    from vllm import AsyncEngineArgs

    from raylrl.actors import engine
    from raylrl.actors.vllm_arguments import vllm_arguments
    from raylrl.actors.vllm_engine import VllmEngine
    from raylrl.models.files import fetch_model_folder

    monkeypatch.setattr(
        engine, "merged_model_folder", lambda model: fetch_model_folder(model.path, {}, download_weights=False)
    )
    too_large = {("Qwen/Qwen3-8B", 1, 24), ("Qwen/Qwen3-32B", 1, 24), ("Qwen/Qwen3-32B", 1, 80)}
    accepted = 0
    for job, gpus, gb in cases(own, case):
        if (case, gpus, gb) in too_large:
            continue
        planned_job = planned(job, gpus, gb)
        for role in vllm_roles(planned_job):
            settings = planned_job.with_model_settings(role.model_name, dtype="bfloat16").settings
            sizes = role.model_settings.engine_kwargs
            arguments = deep_merge(vllm_arguments(VllmEngine(role.model_name, settings, role.is_policy)), sizes)
            config = AsyncEngineArgs(**arguments).create_engine_config()
            scheduler = config.scheduler_config
            cache_config = config.cache_config
            assert scheduler.max_num_seqs == sizes["max_num_seqs"]
            assert scheduler.max_num_batched_tokens == sizes["max_num_batched_tokens"]
            assert cache_config.gpu_memory_utilization == role.model_settings.gpu_memory_utilization
            assert cache_config.kv_cache_memory_bytes == sizes.get("kv_cache_memory_bytes")
            assert config.parallel_config.tensor_parallel_size == role.tensor_parallel
            accepted += 1
    assert accepted >= 2


def test_gpus_follow_the_work_so_a_large_judge_gets_most(own):
    models = models_of(own("task=learn2ask", "profile=paper"), 8)
    policy = models["policy"]
    judge = models["judge"]
    # 61 GB of weights and eight contexts of 2 GB do not fit in 68, so a replica takes two GPUs.
    # The judge has the most work. Three workers are the fewest that hold the optimiser, which saves an offload.
    assert (policy.learner.workers, policy.replicas, judge.replicas, judge.tensor_parallel) == (3, 1, 2, 2)
    assert not policy.learner.offload


def test_a_judge_behind_a_url_leaves_all_gpus_to_the_policy(folders):
    policy = models_of(one_policy(folders["7B"], "/models.judge.url=http://127.0.0.1:1"), 8)["policy"]
    assert policy.learner.workers + policy.replicas == 8


@pytest.mark.parametrize("gpus", [1, 2, 3, 5, 8])
def test_scorers_and_a_reward_model_are_given_room_and_no_gpu_is_left_idle(folders, gpus):
    assert total_gpus(training_run_resources(planned(with_reward_model(folders, "1.5B"), gpus))) > gpus - 0.01


@pytest.mark.parametrize(
    ("size", "workers", "zero", "offload"),
    [
        ("1.5B", 4, 0, False),  # 16 bytes a parameter are 23 GB.
        ("7B", 4, 2, False),  # Over four workers: 11 bytes at stage 1 are 78 GB, and 6 at stage 2 are 43.
        ("32B", 32, 3, False),  # The weights alone are 61 GB.
        ("32B", 8, 3, True),  # Over eight workers, 18 bytes a parameter are 69 GB.
    ],
)
def test_the_learner_shards_no_more_than_it_must(folders, size, workers, zero, offload):
    learner = models_of(one_policy(folders[size], f"learner.workers={workers}"), 64)["policy"].learner
    assert (learner.workers, learner.zero, learner.offload) == (workers, zero, offload)


def test_offload_is_planned_only_where_the_host_can_hold_it(own, folders):
    job = own("task=learn2ask", "profile=paper")  # 22 bytes for each of 7.6 billion parameters are 156 GB.
    # Five GPUs leave the learner two, which is too few for the optimiser. Without offload, the judge must do with one.
    assert models_of(job, 5, host_memory_gb=180)["policy"].learner.offload
    learner = models_of(job, 5, host_memory_gb=170)["policy"].learner
    assert not learner.offload and learner.workers > 1
    message = refusal(one_policy(folders["7B"], "learner.offload=true"), 8, host_memory_gb=100)
    assert_names(message, "models.policy.learner.offload", "policy learner", "141.9 GB", "host memory")
    assert_states_shortfall(message, allowed=90)
    assert "host memory" in refusal(one_policy(folders["7B"]), 1, host_memory_gb=100)


def test_longer_sequences_are_tiled_then_split_and_only_then_offloaded(folders):
    def savings(tokens):
        words = "lora.rank=16", "learner.workers=2", "learner.zero=0", f"max_model_len={tokens}"
        learner = models_of(one_policy(folders["Qwen/Qwen3-4B-Instruct-2507"], *words), 4, 24)["policy"].learner
        return learner.tiled_mlp, learner.sequence_parallel, learner.offload_activations

    savings_by_length = [savings(tokens) for tokens in range(8192, 131072, 8192)]
    found = list(dict.fromkeys(savings_by_length))  # This drops repeats, and keeps the order.
    assert found == [(False, 1, False), (True, 1, False), (True, 2, False), (True, 2, True)]


def test_a_pinned_split_gets_workers_in_whole_groups_or_a_refusal(folders):
    job = one_policy(folders["Qwen/Qwen3-8B"], "learner.sequence_parallel=4")
    assert models_of(job, 16)["policy"].learner.workers in (4, 8, 12)
    assert_names(refusal(job, 3), "5 GPUs", "policy learner 4", "policy engines 1")


def test_an_engine_splits_by_a_divisor_of_its_heads_within_a_node(folders):
    job = with_judge(folders, "1.5B", "32B")
    # Over four, weights and eight contexts are 19 GB, beside 2 of the rest. Five divides 40 heads, but not 8 key heads.
    assert models_of(job, 16, 24)["judge"].tensor_parallel == 8
    message = refusal(job, 16, 24, gpus_per_node=3)
    assert_names(message, "judge engines", "models.judge.url")
    assert_states_shortfall(message, allowed=22.8)


def test_a_large_judge_keeps_a_gpu_while_the_policy_shares_the_other(folders):
    models = models_of(with_judge(folders, "7B", "32B", profile="gpu"), 2)
    assert models["judge"].gpus == 1 and models["policy"].gpus < 1


def test_an_engine_that_is_given_a_whole_gpu_gets_a_learner_that_can_broadcast_to_it(folders):
    job = one_policy(folders["1.5B"], "gpus=1", "lora.rank=0", profile="gpu")
    assert can_broadcast(models_of(job, 2)["policy"])
    message = refusal(job, 1)
    assert_names(message, "2 GPUs", "unset", "models.policy.gpus")
    assert_states_shortfall(message, allowed=1)


@pytest.mark.parametrize(
    ("word", "gpus"),
    [
        ("replicas=[2,8]", 8),
        ("replicas=2", 1),
        ("learner.workers=6", 8),
        ("learner.offload=true", 8),
        ("learner.offload=true", 1),
        ("learner.zero=1", 1),
        ("learner.gpus=0.4", 1),
        ("learner.gpus=0", 1),
        ("gpus=0", 2),
        ("gpus=0.25", 1),
        ("gpus=0.25", 4),
        ("tensor_parallel=2", 8),
        ("engine=transformers", 1),
        ("gpu_memory_utilization=0.3", 1),
        ("gpu_memory_utilization=0.3", 8),
        ("engine_kwargs.kv_cache_memory_bytes=2000000000", 1),
        ("engine_kwargs.max_num_seqs=20000", 64),
        ("engine_kwargs.max_num_batched_tokens=100", 8),
        ("labels.kind=spot", 8),
    ],
)
def test_one_pinned_size_is_kept_and_the_rest_is_planned_around_it(folders, word, gpus):
    job = with_judge(folders, "1.5B", "1.5B", word, profile="gpu")
    planned_job = planned(job, gpus)
    models = planned_job.settings.model_dump(mode="json")["models"]
    assert deep_merge(models, job.user_settings["models"]) == models
    for role in vllm_roles(planned_job):
        sizes = role.model_settings.engine_kwargs
        assert sizes["max_num_seqs"] <= sizes["max_num_batched_tokens"]
    assert total_gpus(training_run_resources(planned_job)) > gpus - 1 or word == "replicas=[2,8]"


@pytest.mark.parametrize("role", ["reward", "reward.learner"])
def test_a_reward_models_pinned_fraction_is_kept_free_while_it_learns_and_while_it_serves(folders, role):
    resources = training_run_resources(
        planned(with_reward_model(folders, "1.5B", f"models.{role}.gpus=0.5", profile="gpu"), 1)
    )
    assert 0.99 < total_gpus(resources) == total_gpus(need.later_replacement or need for need in resources) <= 1


def test_pinned_fractions_that_exceed_the_gpus_are_named(folders):
    job = with_judge(folders, "1.5B", "1.5B", "gpus=0.6", "/models.judge.gpus=0.6", profile="gpu")
    assert_names(refusal(job, 1), "2 GPUs", "unset", "models.policy.gpus", "models.judge.gpus")


def test_an_elastic_pool_keeps_room_to_grow_and_few_enough_slots_for_work_to_queue(folders):
    policy = models_of(one_policy(folders["7B"], "replicas=[1,100]"), 16)["policy"]
    assert policy.replicas == (1, 100) and policy.learner.workers < 15 and policy.sequences_at_once == 128


def test_a_users_task_pins_sizes_and_its_policies_and_later_models_all_get_room(folders, tmp_path):
    code = "    policies = ('a', 'b', 'c')\n    frozen_models = lambda self: []\n"
    code += "    defaults = classmethod(lambda cls, profile: {'models': {'b': {'learner': {'zero': 1}}}})\n"
    (tmp_path / "three.py").write_text(PLAIN_TASK.read_text() + code)
    paths = [f"models.{name}.path={folders['1.5B']}" for name in ("a", "b", "c", "judge")]
    models = models_of(job_of("profile=gpu", *paths, task=tmp_path / "three.py"), 1)
    policies = [models["a"], models["b"], models["c"]]
    assert [policy.learner.zero for policy in policies] == [0, 1, 0]
    assert 0.99 < sum(policy.gpus + policy.learner.gpus for policy in policies) + models["judge"].gpus <= 1


def test_fractions_and_caches_that_are_all_pinned_stay_and_must_fit_together(folders):
    engine = "gpus=0.3", "gpu_memory_utilization=0.2", "engine_kwargs={kv_cache_memory_bytes: 1073741824}"
    job = one_policy(folders["7B"], *engine, "learner.gpus=0.3", profile="gpu")
    assert total_gpus(training_run_resources(planned(job, 8))) == 0.6
    message = refusal(job, 8, 32)
    assert_names(message, "share", "policy learner", "policy engines")
    assert_states_shortfall(message, allowed=30.4)
    apart = one_policy(folders["7B"], *engine, "learner.gpus=0.8", profile="gpu")
    assert plan_for(on(apart, 2, 32))


@pytest.mark.parametrize(("gpus", "profile"), [(1, "gpu"), (8, "paper")])
def test_a_runs_stored_settings_are_planned_as_they_are(own, tmp_path, gpus, profile):
    settings = planned(own("task=learn2ask", f"profile={profile}"), gpus).settings
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))
    assert planned(load_job([f"config={tmp_path / 'config.yaml'}"], lambda: 0), gpus).settings == settings


@pytest.mark.parametrize(("file", "gpus", "workers"), [("7b-16gpu", 16, 8), ("32b-64gpu", 64, 32)])
def test_the_large_examples_fit_their_gpus(own, file, gpus, workers):
    learner = models_of(own(f"config={ROOT}/cluster/{file}.yaml"), gpus)["policy"].learner
    assert (learner.workers, learner.zero, learner.offload) == (workers, 3, False)


def test_no_role_gets_more_processes_than_a_batch_can_occupy(folders):
    policy = models_of(one_policy(folders["1.5B"], "/batch.prompts=2", "/staleness=0"), 64)["policy"]
    assert (policy.learner.workers, policy.replicas) == (2 * 5, 2)


def test_a_command_that_trains_nothing_gives_all_gpus_to_its_engines(folders):
    job = on(one_policy(folders["7B"]), 8)
    (role,) = plan_for(job, job.serving_roles(["policy"])).roles
    assert (str(role), role.workers_or_replicas) == ("policy engines", 8)


def test_what_cannot_fit_names_the_role_the_shortfall_and_the_setting(folders):
    message = refusal(one_policy(folders["32B"]), 1, 8)
    assert_names(message, "policy learner", "models.policy.lora.rank")
    assert_states_shortfall(message, allowed=7.6)
    message = refusal(two_policies(folders["32B"]), 2)
    assert_names(message, "4 GPUs", "agent_0 learner 1", ".lora.rank")
    assert_states_shortfall(message, allowed=2)
    message = refusal(two_policies(folders["7B"]), 1)
    assert_names(message, "share", "agent_0 learner", ".lora.rank")
    assert_states_shortfall(message, allowed=76)


@pytest.mark.parametrize(
    ("word", "facts"),
    [
        ("learner.zero=0", ["models.policy.learner.zero"]),
        ("gpu_memory_utilization=0.02", ["models.policy.gpu_memory_utilization", " 1.6 "]),
        # vLLM wants blocks of 16 tokens for one sequence, and one more: 8,208 tokens of 57,344 bytes each.
        (f"engine_kwargs.kv_cache_memory_bytes={8192 * 57344}", ["kv_cache_memory_bytes", 470_679_552]),
        ("replicas=8", ["unset", "models.policy.replicas"]),
    ],
)
def test_a_pinned_size_that_cannot_work_is_named(folders, word, facts):
    assert_names(refusal(one_policy(folders["7B"], word), 8), *facts)


def test_each_process_on_a_shared_gpu_is_kept_out_of_what_the_others_need(folders):
    job = load_job(own_models(folders, "task=learn2ask", "profile=gpu"), lambda: 0)
    roles = sized_roles_of_run(planned(job, 1))
    needs_gb = [peak_memory_per_rank(role).total_gb for role in roles]
    assert len(roles) == 3
    for role, own_gb in zip(roles, needs_gb, strict=True):
        limit_gb = (role.model_settings.learner if role.kind == "learner" else role.model_settings).max_gpu_memory_gb
        with_runtime_gb = limit_gb + peak_memory_per_rank(role).gb_by_part["runtime"]
        assert own_gb < with_runtime_gb == pytest.approx(80 - (sum(needs_gb) - own_gb), abs=0.06)


def test_a_role_with_its_own_gpus_has_no_limit_and_a_users_limit_is_kept(folders):
    apart = planned(one_policy(folders["1.5B"]), 2).settings.models["policy"]
    assert (apart.max_gpu_memory_gb, apart.learner.max_gpu_memory_gb) == (None, None)
    shared = planned(one_policy(folders["1.5B"], "learner.max_gpu_memory_gb=70"), 1).settings.models["policy"]
    assert shared.max_gpu_memory_gb and shared.learner.max_gpu_memory_gb == 70


@pytest.mark.parametrize("key", ["max_gpu_memory_gb", "learner.max_gpu_memory_gb"])
def test_a_limit_that_a_role_would_run_into_is_refused_by_name(folders, key):
    message = refusal(one_policy(folders["1.5B"], f"{key}=20"), 2)
    assert_names(message, f"models.policy.{key}")
    assert 20 in numbers_in(message) and max(numbers_in(message)) > 20  # The limit, and what the role would take.

import pytest
import yaml

from raylrl.errors import UsageError
from raylrl.job import load_job
from raylrl.sizing.estimate import estimate, misfits
from raylrl.sizing.proposal import propose
from tests.sizing.shapes import one_policy, two_policies, with_changes, with_reward_model


def proposed(job, gpus, gpu_memory_gb=80, **options):
    """The models' settings under the proposal, which must fit."""
    changed = with_changes(job, propose(job, gpus, gpu_memory_gb, **options))
    assert misfits(changed, estimate(changed), gpu_memory_gb) == []
    assert all(0 < it.gpus <= 1 and it.gb <= 0.85 * gpu_memory_gb for it in estimate(changed))
    assert claimed(changed) <= gpus
    return changed.settings.models


def claimed(job):
    models, total = job.settings.models, 0.0
    for name in {job.settings.target_of(it) for it in [*job.task.policies, *job.task.frozen_models()]}:
        serving = models[name].gpus * models[name].tensor_parallel * models[name].max_replicas
        learning = models[name].learner.gpus * models[name].learner.workers
        if name in job.task.policies:
            total += serving + learning
        else:
            total += max(serving, learning) if name == job.task.reward_model else serving
    return round(total, 6)


def with_judge(folders, policy, judge, *words):
    return one_policy(folders[policy], f"/models.judge.path={folders[judge]}", *words)


@pytest.mark.parametrize("build", [one_policy, two_policies])
@pytest.mark.parametrize(
    ("size", "gpus", "gpu_memory_gb"),
    [("1.5B", 1, 40), ("7B", 1, 141), *((size, gpus, 80) for size in ("7B", "32B") for gpus in (8, 16, 64))],
)
@pytest.mark.parametrize("profile", ["cpu", "gpu", "paper"])
def test_a_proposal_fits_and_loads_from_a_file(folders, tmp_path, build, size, gpus, gpu_memory_gb, profile):
    job = build(folders[size], profile=profile)
    models = proposed(job, gpus, gpu_memory_gb)
    tree = with_changes(job, propose(job, gpus, gpu_memory_gb)).settings.model_dump(mode="json")
    (tmp_path / "proposal.yaml").write_text(yaml.safe_dump(tree))
    assert load_job([f"config={tmp_path / 'proposal.yaml'}"], lambda: 0).settings.models == models


@pytest.mark.parametrize("gpus", [1, 2, 3, 5, 8, 16, 64])
def test_scorers_and_a_reward_model_are_given_room(folders, gpus):
    proposed(with_reward_model(folders, "1.5B"), gpus)


def test_eight_gpus_go_three_to_learn_three_to_sample_and_two_to_judge(folders):
    models = proposed(with_judge(folders, "7B", "32B"), 8)
    assert (models["policy"].learner.workers, models["policy"].replicas) == (3, 3)
    # 61 GB of weights and eight contexts of 2 GB do not fit in 68.
    assert (models["judge"].tensor_parallel, models["judge"].replicas) == (2, 1)


@pytest.mark.parametrize(
    ("size", "gpus", "zero", "offload"),
    [
        ("1.5B", 8, 0, False),  # 16 bytes a parameter are 23 GB.
        ("7B", 8, 2, False),  # Over four workers: 11 bytes at stage 1 are 78 GB, and 6 at stage 2 are 43.
        ("32B", 64, 3, False),  # The weights alone are 61 GB.
        ("32B", 16, 3, True),  # Over eight workers, 18 bytes a parameter are 69 GB.
    ],
)
def test_the_learner_shards_no_more_than_it_must(folders, size, gpus, zero, offload):
    learner = proposed(one_policy(folders[size]), gpus)["policy"].learner
    assert (learner.workers, learner.zero, learner.offload) == (gpus // 2, zero, offload)


def test_an_engine_splits_by_a_divisor_of_its_heads_within_a_node(folders):
    job = with_judge(folders, "1.5B", "32B")
    # Over four, weights and eight contexts are 19 GB, beside 2 of the rest. Five divides 40 heads, but not 8 key heads.
    assert proposed(job, 16, 24)["judge"].tensor_parallel == 8
    with pytest.raises(UsageError, match="The judge engines would need"):
        propose(job, 16, 24, gpus_per_node=3)


def test_lora_is_added_only_if_all_weights_do_not_fit_a_shared_gpu(folders):
    assert proposed(one_policy(folders["1.5B"]), 1)["policy"].lora.rank == 0
    policy = proposed(one_policy(folders["7B"]), 1)["policy"]
    assert policy.lora.rank == 16
    assert policy.engine_kwargs["kv_cache_memory_bytes"] > 0


def test_a_large_judge_keeps_a_gpu_while_the_policy_shares_the_other(folders):
    models = proposed(with_judge(folders, "7B", "32B"), 2)
    assert models["judge"].gpus == 1
    assert models["policy"].gpus < 1


def test_whole_gpus_drop_the_cache_limit_of_a_shared_one(folders):
    policy = proposed(one_policy(folders["7B"], profile="gpu"), 8)["policy"]
    assert (policy.engine_kwargs["kv_cache_memory_bytes"], policy.gpu_memory_utilization) == (None, 0.85)


def test_an_elastic_pool_stays_elastic(folders):
    assert proposed(one_policy(folders["7B"], "replicas=[1,100]"), 16)["policy"].replicas == (1, 8)


def test_no_role_gets_more_processes_than_a_batch_can_occupy(folders):
    policy = proposed(one_policy(folders["1.5B"], "/batch.prompts=2", "/staleness=0"), 64)["policy"]
    assert (policy.learner.workers, policy.replicas) == (2 * 5, 2)


def test_what_cannot_fit_names_the_role_and_the_shortfall(folders):
    with pytest.raises(UsageError, match=r"The policy learner would need \d+\.\d GB at the least, \d+\.\d more"):
        propose(one_policy(folders["32B"]), 1, 80)
    with pytest.raises(UsageError, match=r"need 6 GPUs \(agent_0 learner 2, .*\), 2 more than the 4 given"):
        propose(two_policies(folders["32B"]), 4, 80)
    with pytest.raises(UsageError, match=r"Sharing one, they need .* GB \(agent_0 learner "):
        propose(two_policies(folders["7B"]), 1, 80)
    with pytest.raises(UsageError, match="at least 1"):
        propose(one_policy(folders["7B"]), 0, 80)

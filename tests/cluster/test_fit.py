from collections import Counter

import pytest

from raylrl.cluster import nodes
from raylrl.cluster.nodes import Inventory, Node, with_node_types
from raylrl.cluster.placement import check_fit, describe_shortfall
from raylrl.cluster.resources import learner_resources, pool_resources, resources_of_roles, training_run_resources
from raylrl.errors import UsageError
from tests.support.local import job_of
from tests.support.messages import lines_naming

HEAD = Node({}, id="head")
SIZES = {
    "paper": ["models.policy.replicas=4", "models.policy.learner.workers=2", "models.judge.tensor_parallel=2"],
    "gpu": [f"models.{role}.gpus=0.3" for role in ("policy", "policy.learner", "judge")],
}


def up(gpus, cpus=32, accelerator=None, **labels):
    resources = {"GPU": gpus, "CPU": cpus}
    if accelerator:
        resources[f"accelerator_type:{accelerator}"] = 1
    return Node(resources, labels, "id")


def lack(nodes, *words, profile="paper"):
    job = job_of(f"profile={profile}", *SIZES[profile], *words)
    resources = resources_of_roles(job, job.roles)
    return describe_shortfall(resources, nodes if isinstance(nodes, Inventory) else Inventory([HEAD, *nodes]))


def autoscaled(limit=9, running=(), **kinds):
    types = {
        name: {"resources": resources, "max_workers": 2, "labels": {"kind": name}} for name, resources in kinds.items()
    }
    config = {"max_workers": limit, "head_node_type": "head", "available_node_types": types | {"head": {}}}
    return with_node_types([HEAD, *(up(8) for _ in running)], Counter(running), config)


@pytest.mark.parametrize("nodes", [[up(8)], [up(3), up(3), up(2)], [up(1)] * 6 + [up(2)]])
def test_eight_gpus_hold_a_tensor_parallel_judge_if_two_share_a_node(nodes):
    assert lack(nodes) is None


@pytest.mark.parametrize(
    ("nodes", "words", "facts"),
    [
        (
            [up(1)] * 16,
            [],
            ["judge engines", "1 x 2 CPU, 2 GPU", "room for 0", "1", "most GPUs", "1"],
        ),
        (
            [up(7)],
            [],
            ["policy engines", "4 x 1 CPU, 1 GPU", "room for 3", "4", "all roles", "8 GPUs"],
        ),
        ([up(8, cpus=6)], [], ["8 CPUs", "cluster", "8 GPUs", "6 CPUs", "models.policy"]),
        (
            [up(8, cpus=8)] * 4,
            ["models.policy.learner.cpus=9"],
            ["most CPUs", "8", "models.policy.learner"],
        ),
        ([up(8, accelerator="L4")], ["models.judge.accelerator=H100"], ["accelerator H100", "room for 0"]),
        (
            [up(8, kind="spot")],
            ["models.policy.learner.labels.kind=!spot"],
            ["no node", "accelerator", "labels"],
        ),
        ([up(8)], ["rollout.cpus=20"], ["rollout workers", "2 x 20 CPU", "room for 1"]),
    ],
)
def test_a_request_that_cannot_fit_names_its_role_and_the_shortfall(nodes, words, facts):
    assert lines_naming(lack(nodes, *words), *facts)


def test_a_choosy_role_gets_its_node_before_one_that_could_go_anywhere():
    assert lack([up(2, kind="a"), up(6, kind="b")], "models.policy.learner.labels.kind=in(a, c)") is None


def test_the_role_that_fewer_nodes_suit_goes_first_however_wide_the_other():
    nodes = [up(2, accelerator="H100", kind="a"), up(6, accelerator="H100", kind="b")]
    assert lack(nodes, "models.judge.accelerator=H100", "models.policy.learner.labels.kind=a") is None


@pytest.mark.parametrize("role", ["reward", "reward.learner"])
def test_a_reward_model_must_fit_both_as_it_learns_and_as_it_serves(llama, role):
    words = [f"models.{name}.path={llama}" for name in ("coder", "describer", "reward", "encoder")]
    job = job_of(*words, f"models.{role}.labels.kind=a", task="text2chart")
    with pytest.raises(UsageError, match=f"See models.{role},"):
        check_fit(training_run_resources(job), Inventory([up(0)]), job.settings)


def test_a_share_of_a_gpu_lies_within_one_gpu():
    shares = [f"models.{setting}=0.6" for setting in ("policy.gpus", "policy.learner.gpus", "judge.gpus")]
    assert lack([up(1)], profile="gpu") is None and lack([up(3)], *shares, profile="gpu") is None
    assert lack([up(2)], *shares, profile="gpu")


def test_only_the_least_of_an_elastic_pool_must_fit():
    assert lack([up(8)], "models.policy.replicas=[4,400]") is None


@pytest.mark.parametrize("replicas", ["0", "[0,2]", "[3,2]", "[1,2,3]", "1.5", "many"])
def test_a_range_of_replicas_must_rise_from_one(replicas):
    with pytest.raises(UsageError, match=r"models.policy.replicas: .* neither a count"):
        job_of(f"models.policy.replicas={replicas}")


def test_nodes_that_the_autoscaler_could_bring_count_up_to_both_of_its_limits():
    node = {"GPU": 4, "CPU": 8}
    assert [autoscaled(limit, a=node, b=node).max_total("GPU") for limit in (1, 3, 9)] == [4, 12, 16]
    assert autoscaled(running=["a"], a=node).max_total("GPU") == 8 + 4
    assert lack(autoscaled(2, a=node, b=node), "models.judge.labels.kind=b") is None
    assert "no node type declares" in lack(autoscaled(a=node, b=node), "models.judge.accelerator=H100")
    assert "at most 4 GPUs" in lack(autoscaled(1, a=node, b=node))


def test_an_autoscaler_whose_node_types_are_unknown_is_no_laptop(monkeypatch):
    from raylrl.cluster import connection

    assert not autoscaled(a={}).lists_all_nodes
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --no-monitor")
    monkeypatch.delenv("RAY_CLUSTER_NAME", raising=False)
    monkeypatch.setattr(connection, "connect_if_cluster_runs", lambda: True)
    monkeypatch.setattr(
        connection, "cluster_inventory", lambda: with_node_types([HEAD], Counter(), nodes.autoscaler_config(""))
    )
    with pytest.raises(UsageError, match="Set profile="):
        connection.count_cluster_gpus()


def test_a_role_claims_a_cpu_for_each_gpu_and_all_gpus_of_a_tensor_parallel_engine_at_once():
    settings = job_of("profile=paper", *SIZES["paper"], "models.policy.learner.accelerator=H100").settings
    assert pool_resources(settings, "judge").bundle == {"CPU": 2, "GPU": 2}
    assert learner_resources(settings, "policy").bundle == {"CPU": 1, "GPU": 1, "accelerator_type:H100": 0.001}

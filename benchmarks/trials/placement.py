"""Checks that each task's `paper` profile, and each large example at its most replicas, is placed as it is planned.

    scripts/loopback python -m benchmarks.placement [TASK or FILE.yaml ...]

Ray's autoscaler brings nodes of 8 logical GPUs, from none. A *role* is anything that needs a place on them: a learner,
or a *pool*, which is the replicas of one engine, scorer or sandbox. The roles load no model, and the plan reads the
configs in tests/sizing/shapes.py. In the case "learn2ask-in-turns", all models take turns on the same GPUs.

The program prints a JSON line for each case. It fails if a role has other GPUs or nodes than it asked for, or if a GPU
is claimed twice.
"""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import ROOT
from raylrl.console import print_results, stdout_reserved_for_results
from raylrl.tasks.loading import BUILT_IN_TASKS
from tests.support.processes import local_cluster

# Ray reads some of its environment variables as it is imported. So whatever imports Ray is imported only inside the
# functions below, which run once the variables of the local cluster are set.

RELEASE_S = 60
IN_TURNS = "learn2ask-in-turns"
DEFAULT_CASES = [*BUILT_IN_TASKS, IN_TURNS, str(ROOT / "cluster/7b-16gpu.yaml"), str(ROOT / "cluster/32b-64gpu.yaml")]


def reserved_gpu_count():
    """Returns how many of the cluster's GPUs some job holds."""
    from raylrl.cluster.nodes import Inventory, live_nodes, unclaimed_inventory

    return Inventory(live_nodes()).max_total("GPU") - unclaimed_inventory().max_total("GPU")


async def wait_until_gpus_are_free():
    """Waits until Ray has released the last case's GPUs, which the plan would otherwise take for another job's."""
    async with asyncio.timeout(RELEASE_S):
        while reserved_gpu_count() > 0:
            await asyncio.sleep(0.5)


def planned_job(case, model_folders):
    """Returns the case's task and settings, as the plan sizes them, and with each model at its most replicas."""
    from raylrl.cluster.connection import count_cluster_gpus
    from raylrl.commands.arguments import load_job
    from raylrl.sizing.fitting import fit_to_gpus
    from tests.sizing.shapes import own_models

    if case == IN_TURNS:
        what_to_run = "task=learn2ask"
    elif case.endswith(".yaml"):
        what_to_run = f"config={case}"
    else:
        what_to_run = f"task={case}"
    settings = own_models(model_folders, what_to_run, "profile=paper")  # This replaces each hub model with a folder.
    settings += ["colocate=true", "gpus=16"] if case == IN_TURNS else ["colocate=false"]
    settings += ["gpu_memory_gb=80", "host_memory_gb=1024"]  # Logical GPUs have no size of their own.
    job = fit_to_gpus(load_job(settings, count_cluster_gpus))

    most_replicas = {name: {"replicas": model.max_replicas} for name, model in job.settings.models.items()}
    job = job.with_settings({"models": most_replicas})
    job.task.reward_model = None  # A reward model that is still to be trained would get no pool.
    return job


async def place_and_check(case, model_folders):
    """Places the case's roles as a run would, and checks where they are. Returns how many GPUs and nodes they have."""
    from raylrl.cluster.connection import connect_if_cluster_runs
    from raylrl.cluster.nodes import cluster_inventory
    from raylrl.cluster.placement import check_fit
    from raylrl.cluster.resources import resources_of_roles
    from raylrl.rollout.rollouts import Rollouts
    from tests.support.placement import EmptyLearner, EmptyPools

    assert connect_if_cluster_runs()
    await wait_until_gpus_are_free()
    job = planned_job(case, model_folders)
    roles = resources_of_roles(job, job.roles)  # What each role asks Ray for.
    check_fit(roles, cluster_inventory(), job.settings)

    with patch("raylrl.rollout.rollouts.ModelPools", EmptyPools):
        rollouts = Rollouts(job, job.roles)
    turn_gpus = rollouts.pools.colocated_gpus
    learners = {name: EmptyLearner(name, job.settings, [], turn_gpus=turn_gpus) for name in job.task.policies}
    try:
        async with rollouts:
            await rollouts.place_roles(roles, {name: learner.place for name, learner in learners.items()})
            if case == IN_TURNS:
                model_roles = [role for role in roles if role.learner_name or role.pool_name in job.settings.models]
                shared_gpus = await turn_gpus.wait_until_reserved()
                places_by_role = [await start_and_locate(role, rollouts, learners) for role in model_roles]
                return check_shared_gpus(shared_gpus, model_roles, places_by_role)
            places_by_role = await asyncio.gather(*(start_and_locate(role, rollouts, learners) for role in roles))
            return check_own_gpus(roles, places_by_role)
    finally:
        await asyncio.gather(*(learner.stop() for learner in learners.values()))


async def start_and_locate(role, rollouts, learners):
    """Starts the role, and returns the place of each of its processes.

    A place has the id of the `node`, the `gpus` that Ray has reserved for the process, the GPUs that are `visible` to
    CUDA, and Ray's placement `group`, if there is one.
    """
    if role.pool_name:
        replicas = await rollouts.start_pool(role.pool_name)
        # A stub calls the replica's methods, here with the deadline `timeouts.start_s`.
        return await asyncio.gather(*(replica.stub("start_s").where() for replica in replicas))
    learner = learners[role.learner_name]
    await learner.start()
    return await learner.where()


def check_own_gpus(roles, places_by_role):
    """Asserts that each role has the GPUs and the kind of node that it asked for, and that no GPU has two users."""
    from raylrl.cluster.nodes import live_nodes

    labels_by_node = {node.id: node.labels for node in live_nodes()}
    users_by_gpu = Counter()
    for role, places in zip(roles, places_by_role, strict=True):
        assert len(places) == role.process_count, role
        for place in places:
            assert len(place["gpus"]) == role.gpus_per_process, role
            assert role.labels.items() <= labels_by_node[place["node"]].items(), role
            assert bool(place["group"]) == bool(role.learner_name), role  # Only a learner has a placement group.
            for gpu in place["gpus"]:
                users_by_gpu[place["node"], gpu] += 1
    assert set(users_by_gpu.values()) == {1}, users_by_gpu
    nodes = {node for node, _gpu in users_by_gpu}
    return {"gpus": len(users_by_gpu), "nodes": len(nodes)}


def check_shared_gpus(shared_gpus, roles, places_by_role):
    """Asserts that Ray has given out the shared GPUs once, and that each role lies on them in order, reserving none."""
    expected_gpus = [(shared.node, shared.device_id) for shared in shared_gpus]
    node_of_each_gpu = [shared.node for shared in shared_gpus]
    assert len(set(expected_gpus)) == reserved_gpu_count()

    for role, places in zip(roles, places_by_role, strict=True):
        assert not any(place["gpus"] for place in places), role
        if role.learner_name:
            assert sorted(place["node"] for place in places) == node_of_each_gpu, role
        else:
            visible_gpus = []
            for place in places:
                visible_gpus += [(place["node"], gpu) for gpu in place["visible"].split(",")]
            assert visible_gpus == expected_gpus, role
    return {"gpus": len(expected_gpus), "nodes": len(set(node_of_each_gpu))}


def check_cases(cases, folder):
    """Checks each case on the running cluster, and prints its result. `folder` gets the models' configs."""
    import ray

    from tests.sizing.shapes import write_folders

    model_folders = write_folders(folder)
    try:
        for case in cases:
            started_at = time.monotonic()
            counts = asyncio.run(place_and_check(case, model_folders))
            result = {"case": Path(case).name, **counts, "seconds": round(time.monotonic() - started_at)}
            print_results([json.dumps(result)])
    finally:
        ray.shutdown()  # Otherwise the report of an error would wait for a cluster that has gone.


def main(cases):
    python_path = [str(ROOT)]  # The cluster's actors import tests/support/placement.py.
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(python_path)
    with (
        stdout_reserved_for_results(),  # Whatever else is printed goes to standard error.
        local_cluster("--nodes=8", "--gpus=8", "--cpus=10", "--idle-s=600") as cluster_environment,
        TemporaryDirectory() as folder,
    ):
        os.environ.update(cluster_environment)
        check_cases(cases or DEFAULT_CASES, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])

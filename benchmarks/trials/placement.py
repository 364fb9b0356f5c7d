"""Is each `paper` profile, and each large example at its most replicas, placed as it is planned?

    scripts/loopback python benchmarks/placement.py [TASK or FILE.yaml ...]

Ray's autoscaler brings nodes of 8 logical GPUs, from none. The roles load no model, and the plan reads the
configs in tests/sizing/shapes.py. Prints a JSON line for each case, and fails if a role has other GPUs or
nodes than it asked for, or if a GPU is claimed twice.
"""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT))

from raylrl.console import only_results, print_results  # noqa: E402
from raylrl.tasks.loading import BUILT_IN  # noqa: E402
from tests.support.processes import local_cluster  # noqa: E402

RELEASE_S = 60
TURNS = "learn2ask-in-turns"


async def placed(case, folders, *, in_turns):
    from raylrl.cluster.connection import cluster_gpus, is_attached
    from raylrl.cluster.nodes import Inventory, free_room, inventory, live_nodes
    from raylrl.cluster.placement import check_fit
    from raylrl.cluster.resources import job_resources
    from raylrl.commands.arguments import load_job
    from raylrl.rollout import rollouts as module
    from raylrl.sizing.fitting import fit_to_gpus
    from tests.sizing.shapes import own_models
    from tests.support.placement import EmptyLearner, EmptyPools

    words = own_models(folders, f"config={case}" if case.endswith(".yaml") else f"task={case}", "profile=paper")
    words += ["colocate=true", "gpus=16"] if in_turns else ["colocate=false"]
    assert is_attached()
    async with asyncio.timeout(RELEASE_S):  # Or the plan would take the last case's GPUs for another job's.
        while free_room().most("GPU") < Inventory(live_nodes()).most("GPU"):
            await asyncio.sleep(0.5)
    job = fit_to_gpus(
        load_job([*words, "gpu_memory_gb=80", "host_memory_gb=1024"], cluster_gpus)
    )  # Logical GPUs have no size.
    job = job.changed({"models": {name: {"replicas": it.max_replicas} for name, it in job.settings.models.items()}})
    job.task.reward_model, module.ModelPools = None, EmptyPools
    resources = job_resources(job, job.roles)
    check_fit(resources, inventory(), job.settings)
    rollouts = module.Rollouts(job, job.roles)
    learners = {
        name: EmptyLearner(name, job.settings, [], turn_gpus=rollouts.pools.turn_gpus) for name in job.task.policies
    }
    try:
        async with rollouts:
            await rollouts.place(resources, {name: it.place for name, it in learners.items()})

            async def whereabouts(required):
                if required.pool:
                    return await asyncio.gather(
                        *(it.stub("start_s").where() for it in await rollouts.start(required.pool))
                    )
                await learners[required.learner].start()
                return await learners[required.learner].where()

            if in_turns:
                roles = [it for it in resources if it.learner or it.pool in job.settings.models]
                return verified_turns(
                    await rollouts.pools.turn_gpus.held(), roles, [await whereabouts(it) for it in roles]
                )
            return verified(resources, await asyncio.gather(*map(whereabouts, resources)))
    finally:
        await asyncio.gather(*(it.stop() for it in learners.values()))


def verified(resources, found):
    from raylrl.cluster.nodes import live_nodes

    labels = {node.id: node.labels for node in live_nodes()}
    for required, processes in zip(resources, found, strict=True):
        assert [len(it["gpus"]) for it in processes] == [required.gpus] * required.count, required
        assert all(required.labels.items() <= labels[it["node"]].items() for it in processes), required
        assert all(bool(it["group"]) == bool(required.learner) for it in processes), required
    users = Counter((it["node"], gpu) for processes in found for it in processes for gpu in it["gpus"])
    assert set(users.values()) == {1}, users
    return {"gpus": len(users), "nodes": len({node for node, _ in users})}


def verified_turns(cards, resources, found):
    """Ray has given out the cards once. Each role lies on them in their order, and reserves none."""
    from raylrl.cluster.nodes import Inventory, free_room, live_nodes

    places = [(it.node, it.gpu) for it in cards]
    assert len(set(places)) == Inventory(live_nodes()).most("GPU") - free_room().most("GPU")
    for required, processes in zip(resources, found, strict=True):
        assert not any(it["gpus"] for it in processes), required
        if required.learner:
            assert sorted(it["node"] for it in processes) == [it.node for it in cards], required
        else:
            assert [(it["node"], gpu) for it in processes for gpu in it["visible"].split(",")] == places, required
    return {"gpus": len(places), "nodes": len(dict(places))}


def main(cases):
    with (
        only_results(),
        local_cluster("--nodes=8", "--gpus=8", "--cpus=10", "--idle-s=600") as environment,
        ExitStack() as stack,
    ):
        os.environ.update(environment)
        folders = import_module("tests.sizing.shapes").write_folders(Path(stack.enter_context(TemporaryDirectory())))
        stack.callback(import_module("ray").shutdown)  # Or an error would wait for a cluster that has gone.
        for case in cases or [
            *BUILT_IN,
            TURNS,
            *(str(ROOT / f"cluster/{it}.yaml") for it in ("7b-16gpu", "32b-64gpu")),
        ]:
            started = time.monotonic()
            result = asyncio.run(placed("learn2ask" if case == TURNS else case, folders, in_turns=case == TURNS))
            print_results(
                [json.dumps({"case": Path(case).name, **result, "seconds": round(time.monotonic() - started)})]
            )


if __name__ == "__main__":
    main(sys.argv[1:])

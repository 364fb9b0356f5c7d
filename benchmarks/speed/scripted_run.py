"""The `raylrl` command with scripted engines and a scripted learner. All that lies between those two is real.

The `coordination` benchmark runs it as `python -m benchmarks.speed.scripted_run run ...`. The *driver* is this process,
which commands the run. The *rollout workers* are the actors that run the task.
"""

import asyncio
import sys
import time
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import ray

from benchmarks.speed.scripted_roles import ScriptedWorker
from raylrl.commands import cli
from raylrl.learner.group import LearnerGroup
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.rollouts import Rollouts
from raylrl.training import restarts


class ScriptedPools(ModelPools):
    """Starts a `ScriptedEngine` wherever a run would start a real engine."""

    def replica_recipe(self, name):
        return replace(super().replica_recipe(name), import_path="benchmarks.speed.scripted_roles:ScriptedEngine")


class TimedRollouts(Rollouts):
    """Adds the CPU seconds of the driver and of the rollout workers, with all their threads, to each step's metrics."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._last_cpu_seconds = Counter()

    async def rollout(self, item, episode_id, step):
        episode = await super().rollout(item, episode_id, step)
        # The clocks are read once in each step, and always at the same point: when its first row is done.
        if episode_id.endswith("-0"):
            cpu_seconds = await self._cpu_seconds()
            episode.counts.update(cpu_seconds - self._last_cpu_seconds)  # An episode's counts become metrics.
            self._last_cpu_seconds = cpu_seconds
        return episode

    async def _cpu_seconds(self):
        """Returns the CPU time that the workers and the driver have used so far, under the names of their metrics."""
        readings = []
        for worker in self._workers.serving_replicas():
            # `__ray_call__` runs a function in an actor's process, and passes it the actor.
            readings.append(worker.actor.__ray_call__.remote(lambda actor: time.process_time()))
        worker_s = sum(await asyncio.gather(*readings))
        return Counter({"cpu/worker_s": worker_s, "cpu/driver_s": time.process_time()})


def run_scripted_worker(learner):
    """Stands in for `LearnerGroup._run_fit`, which runs Ray Train's workers until they have ended."""
    worker = ScriptedWorker.options(max_concurrency=2).remote()  # The second thread answers health checks.
    try:
        ray.get(worker.serve.remote(learner._mailbox))
    finally:
        learner._fit.set_result(None)  # This tells the learner that its workers have ended.


if __name__ == "__main__":
    with (
        patch.object(restarts, "ModelPools", ScriptedPools),
        patch.object(restarts, "Rollouts", TimedRollouts),
        patch.object(LearnerGroup, "_run_fit", run_scripted_worker),
    ):
        sys.exit(cli.main())

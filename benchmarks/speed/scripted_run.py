"""The `raylrl` command with scripted engines and a scripted learner. All that lies between them is real."""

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


class ScriptedPools(ModelPools):
    def service(self, name):
        return replace(super().service(name), import_path="benchmarks.speed.scripted_roles:ScriptedEngine")


class TimedRollouts(Rollouts):
    """Adds the CPU seconds of the driver and of the workers, with all their threads, to each step's counts."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._seconds = Counter()

    async def rollout(self, item, episode_id, step):
        episode = await super().rollout(item, episode_id, step)
        if episode_id.endswith("-0"):  # Once for each step, and at the same point of it.
            clocks = (it.actor.__ray_call__.remote(lambda _: time.process_time()) for it in self._workers.serving())
            now = Counter({"cpu/worker_s": sum(await asyncio.gather(*clocks)), "cpu/driver_s": time.process_time()})
            episode.counts.update(now - self._seconds)
            self._seconds = now
        return episode


def fit(group):
    worker = ScriptedWorker.options(max_concurrency=2).remote()  # The second thread answers health checks.
    try:
        ray.get(worker.serve.remote(group._mailbox))
    finally:
        group._fit.set_result(None)


if __name__ == "__main__":
    roles = patch.multiple("raylrl.training.restarts", ModelPools=ScriptedPools, Rollouts=TimedRollouts)
    with roles, patch.object(LearnerGroup, "_run_fit", fit):
        sys.exit(cli.main())

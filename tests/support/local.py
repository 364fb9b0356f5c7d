"""The real services in the test's own process, for tests that are not about Ray."""

import asyncio
import json
import os
from importlib import import_module
from pathlib import Path

import pytest

from raylrl.commands.arguments import load_job
from raylrl.records import Reply
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.worker import RolloutWorker

PLAIN_TASK = Path(__file__).parents[2] / "examples/brevity.py"


def job_of(*words, task="learn2ask", command="run"):
    return load_job([f"task={task}", *map(str, words)], lambda: 0, command)


def real_data(name):
    """A public data file that is not part of the project. The test skips without it."""
    path = Path(os.environ.get("RAYLRL_REAL_DATA", Path(__file__).parents[3] / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"set RAYLRL_REAL_DATA to a folder that holds {name}")
    return path


class LocalPools(PoolClient):
    """Each service is frozen, lives in this process, and starts on first use."""

    def __init__(self, job):
        super().__init__(job.settings)
        self._job, self._services, self.sent = job, {}, []

    async def call(self, pool, method, arguments, **routing):
        self.sent.append(arguments)
        if pool == self._job.untrained_reward_model():
            return None
        if pool not in self._services:
            self._services[pool] = asyncio.ensure_future(self._start(pool))
        return await getattr(await self._services[pool], method)(*arguments)

    async def _start(self, pool):
        recipe = ModelPools(self._job).service(pool)
        module, _, class_name = recipe.import_path.partition(":")
        service = getattr(import_module(module), class_name)(*recipe.arguments)
        await service.start()
        return service


def local_worker(job):
    worker = RolloutWorker(job.spec)
    worker.pools = LocalPools(job)
    return worker


def context_of(*words):
    job = job_of(*words, task=PLAIN_TASK)
    return EpisodeContext(job, LocalPools(job), "1-0")


def replies_of(*texts):
    return [Reply("policy", text, "stop", prompt=said("hello")) for text in texts]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(source):
    return [json.loads(line) for line in (source if isinstance(source, str) else source.read_text()).splitlines()]


def said(*turns):
    """A conversation that the user opens."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]

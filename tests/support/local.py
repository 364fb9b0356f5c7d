"""The real services in the test's own process, for tests that are not about Ray."""

import asyncio
import json
import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from raylrl.job import load_job
from raylrl.records import Reply
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.services import Services
from raylrl.rollout.worker import RolloutWorker
from raylrl.stages.reward_model import untrained_reward_model

PLAIN_TASK = Path(__file__).parents[2] / "examples/brevity.py"


def job_of(*words, task="learn2ask", command="run"):
    return load_job([f"task={task}", *map(str, words)], lambda: 0, command)


def real_data(name):
    """A public data file that is not part of the project. The test skips without it."""
    path = Path(os.environ.get("RAYLRL_REAL_DATA", Path(__file__).parents[3] / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"set RAYLRL_REAL_DATA to a folder that holds {name}")
    return path


def local_worker(job):
    """A rollout worker whose models are frozen, and start on first use."""
    recipes, services = Services((), job.task.scorers, job.api_keys()), {}

    async def start(name):
        recipe = recipes.of(name, job.settings)
        module, _, class_name = recipe.import_path.partition(":")
        service = getattr(import_module(module), class_name)(*recipe.arguments)
        await service.start()
        return service

    async def call(_, name, method, arguments, load, request):
        if name == untrained_reward_model(job):
            return None
        if name not in services:
            services[name] = asyncio.ensure_future(start(name))
        return await getattr(await services[name], method)(*arguments)

    return RolloutWorker(job.spec, SimpleNamespace(call=SimpleNamespace(remote=call)))


def context_of(*words):
    job = job_of(*words, task=PLAIN_TASK)
    return EpisodeContext(job, local_worker(job)._route("1-0"), "1-0")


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

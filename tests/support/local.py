"""The real services in the test's own process, for tests that are not about Ray."""

import json
import os
from pathlib import Path

import pytest

from raylrl.commands.arguments import load_job
from raylrl.records import Reply
from raylrl.rollout import in_process
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.worker import RolloutWorker

PLAIN_TASK = Path(__file__).parents[2] / "examples/brevity.py"
REAL_DATA = Path(os.environ.get("RAYLRL_REAL_DATA", Path(__file__).parents[3] / "shared/data"))


def job_of(*words, task="learn2ask", command="run"):
    return load_job([f"task={task}", *map(str, words)], lambda: 0, command)


def real_data(name):
    """A public data file that is not part of the project. The test skips without it."""
    path = REAL_DATA / name
    if not path.exists():
        pytest.skip(f"set RAYLRL_REAL_DATA to a folder that holds {name}")
    return path


class LocalPools(in_process.LocalPools):
    def __init__(self, job):
        super().__init__(job)
        self.sent = []

    async def call(self, pool, method, arguments, **routing):
        self.sent.append(arguments)
        return await super().call(pool, method, arguments, **routing)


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
    text = source if isinstance(source, str) else source.read_text()
    return [json.loads(line) for line in text.splitlines()]


def said(*turns):
    """A conversation that the user opens."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]

"""`raylrl run` as a process of its own on a cluster, and the cluster's processes, for trials that kill or measure."""

import json
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import BIN


class Command:
    """It can be started again and again, with one log."""

    def __init__(self, environment, output, log, *words):
        self.environment = environment
        self.output = Path(output)
        self._log = Path(log)
        self.words = list(words)
        self._log.touch()

    def start(self, *more):
        with self._log.open("a") as stream:
            command = [BIN / "raylrl", "run", *map(str, self.words), *more, f"output={self.output}"]
            self.process = subprocess.Popen(command, env=self.environment, stdout=stream, stderr=stream)
        return self

    def finish(self):
        assert self.process.wait(1800) == 0, self.log[-4000:]

    def wait_until(self, condition, timeout_s=600, poll_s=0.1):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-4000:]
            time.sleep(poll_s)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def last_line(self):
        """Of metrics.jsonl."""
        with suppress(OSError, IndexError, ValueError), (self.output / "metrics.jsonl").open("rb") as stream:
            stream.seek(max(stream.seek(0, 2) - 20_000, 0))
            return json.loads(stream.read().split(b"\n")[-2])
        return {}

    @property
    def step(self):
        return self.last_line.get("step", 0)


def state_of(environment, kind, query=""):
    """From Ray's state API: `kind` is "actors", "nodes" or "objects"."""
    token = Path(environment["RAY_AUTH_TOKEN_PATH"]).read_text()
    url = f"{environment['RAY_API_SERVER_ADDRESS']}/api/v0/{kind}?detail=1&limit=10000{query}"
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as answer:
        return json.load(answer)["data"]["result"]["result"]


def live_actors(environment):
    """Each has the `name` that the dashboard shows."""
    actors = state_of(environment, "actors", "&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE")
    return [actor | {"name": actor["repr_name"] or actor["class_name"]} for actor in actors]


def descendants():
    """The only processes that a trial may signal."""
    return {child.pid: child for child in psutil.Process().children(recursive=True)}


def command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

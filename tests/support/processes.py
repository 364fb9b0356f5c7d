"""Clusters and jobs as processes of their own."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
# Each of xdist's processes has ports of its own, so that their clusters can run at once.
FIRST_PORT = 6579 + 10 * int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))
METRICS_PORT = FIRST_PORT + 2


def wait_until(condition, process, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


@contextmanager
def local_cluster(*flags, environment=os.environ):
    """Ray's own autoscaler, through cluster/local.py. Gives the environment that reaches it."""
    ports = f"--port={FIRST_PORT}", f"--dashboard-port={FIRST_PORT + 1}", f"--metrics-port={METRICS_PORT}"
    command = [sys.executable, ROOT / "cluster/local.py", *ports, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as cluster:
        try:
            exports = {}
            while (line := cluster.stdout.readline()).startswith("export"):
                exports.update([shlex.split(line)[1].split("=", 1)])
            assert line == "# ready\n"
            yield environment | exports
        finally:
            cluster.terminate()

"""Clusters and jobs as processes of their own."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent


def wait_until(condition, process, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


@contextmanager
def local_cluster(*flags):
    """Ray's own autoscaler, through cluster/local.py. Gives the environment that reaches it."""
    command = [sys.executable, ROOT / "cluster/local.py", "--port=6579", "--dashboard-port=8465", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            exports = {}
            while (line := cluster.stdout.readline()).startswith("export"):
                exports.update([shlex.split(line)[1].split("=", 1)])
            assert line == "# ready\n"
            yield os.environ | exports
        finally:
            cluster.terminate()

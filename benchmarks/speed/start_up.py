"""From the command to the end of the first warm-up step, for the task of `make run`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.bench import spread


def measure(bench):
    yield {"task": "learn2ask", **spread([_once(bench) for _ in range(bench.repeats)])}


def _once(bench):
    with tempfile.TemporaryDirectory(dir=bench.output) as folder:
        words = "task=learn2ask", "profile=cpu", *bench.settings, "checkpoint.every=0", f"output={folder}"
        started = time.monotonic()
        with subprocess.Popen([sys.executable, "-m", "raylrl", "run", *words], stdout=subprocess.DEVNULL) as run:
            while not Path(folder, "metrics.jsonl").exists():
                if run.poll() is not None:
                    raise SystemExit(f"A run failed with status {run.returncode}.")
                time.sleep(0.1)
            run.terminate()
            return time.monotonic() - started

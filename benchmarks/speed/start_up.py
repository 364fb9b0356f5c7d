"""Times a run of Learn2Ask, the task of `make run`, from the command to the end of its first warm-up step."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.bench import time_columns

POLL_S = 0.1


def measure(bench):
    """Yields one row, which covers `bench.repeats` starts."""
    seconds = [_seconds_to_first_step(bench) for _ in range(bench.repeats)]
    yield {"task": "learn2ask", **time_columns(seconds)}


def _seconds_to_first_step(bench):
    """Starts a run, stops it once it has logged a step, and returns how long that took."""
    with tempfile.TemporaryDirectory(dir=bench.output) as folder:
        words = ["task=learn2ask", "profile=cpu", *bench.settings, "checkpoint.every=0", f"output={folder}"]
        started_at = time.monotonic()
        with subprocess.Popen([sys.executable, "-m", "raylrl", "run", *words], stdout=subprocess.DEVNULL) as process:
            while not Path(folder, "metrics.jsonl").exists():
                if process.poll() is not None:
                    raise SystemExit(f"A run failed with status {process.returncode}.")
                time.sleep(POLL_S)
            process.terminate()
            return time.monotonic() - started_at

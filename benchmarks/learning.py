"""Checks that a task learns under the `cpu` profile, and measures the time and the memory that it takes.

    python -m benchmarks.learning [--task learn2ask] [--seeds 1 2 3] [SETTING=VALUE ...]

It prints a JSON line for each seed, and exits with status 1 unless every seed meets the task's `Targets`.
"""

import argparse
import contextlib
import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class Targets(NamedTuple):
    max_seconds: float = 1200
    max_gb: float = 16
    min_reward_gain: float = 0
    min_decision_accuracy: float = 0


class Gain(NamedTuple):
    """How much a held-out reward has risen from the first evaluation to the last."""

    size: float
    standard_error: float


ROOT = Path(__file__).parents[1]  # Nothing is imported from `benchmarks`, so that this file also runs by its path.
STRICTER_TARGETS = {
    "learn2ask": Targets(max_seconds=600, max_gb=8, min_reward_gain=1.0, min_decision_accuracy=0.85),
    "reflection": Targets(max_seconds=900),
    "rlaif": Targets(max_seconds=900),
}
MIN_EVAL_ROWS = 48
MIN_STANDARD_ERRORS = 3  # The task's reward, and that of each of its policies, must gain more than this many.
REPORTED_METRICS = ("reward", "reward_stderr", "decision_accuracy", "error_ratio", "format", "similarity")
REWARD_METRIC = re.compile(r"eval/(\w+/)?reward")  # The task's "eval/reward", or a policy's, as in "eval/coder/reward".
POLL_S = 0.5
# A program that loads each folder that it is given. With peft installed, transformers loads an adapter's folder too.
LOAD_MODELS = """
import sys
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    AutoModelForCausalLM.from_pretrained(folder)
"""


def memory_gb(parent):
    """Returns the resident memory of a process and all of its descendants.

    Their shared pages hold mostly the same libraries, so those count only once, for the process that has most.
    """
    usages = []
    with contextlib.suppress(psutil.Error):  # Any of the processes may end meanwhile.
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                usages.append(process.memory_info())
    shared_bytes = [getattr(usage, "shared", 0) for usage in usages]  # Only Linux reports these.
    private_bytes = sum(usage.rss for usage in usages) - sum(shared_bytes)
    return (private_bytes + max(shared_bytes, default=0)) / 1e9


def run_for_peak_memory_gb(command):
    """Runs the command in the repository's root, and returns the peak memory of its processes. Exits if it fails."""
    process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    peak_gb = 0.0
    while process.poll() is None:
        peak_gb = max(peak_gb, memory_gb(process))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(POLL_S)
    if process.returncode:
        raise SystemExit(f"The run failed with status {process.returncode}.")
    return peak_gb


def reward_gains(first_eval, last_eval):
    """Returns the `Gain` of each reward between two evaluations, under a name such as "reward" or "coder/reward".

    The evaluations count as independent. They share their rows, so if anything that overstates the standard error.
    """
    gains = {}
    for metric in last_eval:
        error_metric = f"{metric}_stderr"
        if REWARD_METRIC.fullmatch(metric) and error_metric in last_eval:
            standard_error = math.hypot(first_eval[error_metric], last_eval[error_metric])
            gains[metric.removeprefix("eval/")] = Gain(last_eval[metric] - first_eval[metric], standard_error)
    return gains


def meets_targets(task, gains, last_eval, seconds, peak_gb):
    """Returns whether a run of the task has learned enough, within its time and memory."""
    targets = STRICTER_TARGETS.get(task, Targets())
    return (
        gains["reward"].size >= targets.min_reward_gain
        and all(gain.size > MIN_STANDARD_ERRORS * gain.standard_error for gain in gains.values())
        and last_eval["eval/rows"] >= MIN_EVAL_ROWS
        and last_eval.get("eval/decision_accuracy", 0) >= targets.min_decision_accuracy
        and seconds <= targets.max_seconds
        and peak_gb < targets.max_gb
    )


def measure(task, seed, settings, output):
    """Trains with `make run`, checks that transformers can load the exported models, and returns the seed's result."""
    arguments = shlex.join([f"task={task}", "profile=cpu", f"seed={seed}", f"output={output}", *settings])
    started_at = time.monotonic()
    peak_gb = run_for_peak_memory_gb(["make", "run", f"ARGS={arguments}"])
    seconds = time.monotonic() - started_at
    subprocess.run([sys.executable, "-c", LOAD_MODELS, *(output / "final").iterdir()], check=True)

    metric_lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    evaluations = [line for line in metric_lines if "eval/reward" in line]
    assert len(evaluations) >= 2, "The run must evaluate both before and after RL."
    first_eval = evaluations[0]
    last_eval = evaluations[-1]
    result = {
        "seed": seed,
        "seconds": round(seconds),
        "peak_gb": round(peak_gb, 2),
        "eval_rows": last_eval["eval/rows"],
    }
    for name in REPORTED_METRICS:
        before_warmup = metric_lines[0].get(f"base/{name}")
        before_rl = first_eval.get(f"eval/{name}")
        after_rl = last_eval.get(f"eval/{name}")
        logged_values = [round(value, 3) for value in (before_warmup, before_rl, after_rl) if value is not None]
        if logged_values:
            result[name] = logged_values

    gains = reward_gains(first_eval, last_eval)
    result["gains"] = {name: [round(gain.size, 3), round(gain.standard_error, 3)] for name, gain in gains.items()}
    result["meets_targets"] = meets_targets(task, gains, last_eval, seconds, peak_gb)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", default="learn2ask")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the profiles are tuned on seed 0")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()

    results = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as temporary_folder:
            runs_folder = arguments.keep or Path(temporary_folder)
            result = measure(arguments.task, seed, arguments.settings, runs_folder / f"{arguments.task}-seed-{seed}")
        print(json.dumps(result), flush=True)
        results.append(result)
    return 0 if all(result["meets_targets"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Does a task learn under the `cpu` profile, and in what time and memory?

    python benchmarks/learning.py [--task learn2ask] [--seeds 1 2 3] [SETTING=VALUE ...]

Prints a JSON line for each seed. Exits 1 unless every seed meets the targets below.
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

import psutil

MIN_EVAL_ROWS = 48
MIN_STANDARD_ERRORS = 3  # Of the gain, for the task and for each of its policies.
TARGETS = {"seconds": 1200, "gb": 16, "gain": 0, "decision_accuracy": 0}
STRICTER = {
    "learn2ask": {"seconds": 600, "gb": 8, "gain": 1.0, "decision_accuracy": 0.85},
    "reflection": {"seconds": 900},
    "rlaif": {"seconds": 900},
}
# With peft installed, transformers loads an adapter's folder too.
LOAD = "import sys, transformers as t; [t.AutoModelForCausalLM.from_pretrained(it) for it in sys.argv[1:]]"


def memory_gb(root):
    """Resident memory over the process tree. They share the same libraries, so only the largest share counts."""
    infos = []
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                infos.append(process.memory_info())
    shared = [getattr(info, "shared", 0) for info in infos]
    return (sum(info.rss for info in infos) - sum(shared) + max(shared, default=0)) / 1e9


def peak_memory_gb(command):
    """Runs it to its end, in the project's root."""
    run, peak_gb = psutil.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL), 0.0
    while run.poll() is None:
        peak_gb = max(peak_gb, memory_gb(run))
        with contextlib.suppress(psutil.TimeoutExpired):
            run.wait(0.5)
    if run.returncode:
        raise SystemExit(f"The run failed with status {run.returncode}.")
    return peak_gb


def gains_and_errors(first, last):
    """The two evaluations count as independent. They share their rows, so if anything that overstates the error."""
    names = [it for it in last if re.fullmatch(r"eval/(\w+/)?reward", it) and f"{it}_stderr" in last]
    errors = {it: math.hypot(first[f"{it}_stderr"], last[f"{it}_stderr"]) for it in names}
    return {it.removeprefix("eval/"): (last[it] - first[it], errors[it]) for it in names}


def measure(task, seed, settings, output):
    words = shlex.join([f"task={task}", "profile=cpu", f"seed={seed}", f"output={output}", *settings])
    started, peak_gb = time.monotonic(), peak_memory_gb(["make", "run", f"ARGS={words}"])
    seconds = time.monotonic() - started
    subprocess.run([sys.executable, "-c", LOAD, *(output / "final").iterdir()], check=True)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (line for line in lines if "eval/reward" in line)
    result = {"seed": seed, "seconds": round(seconds), "peak_gb": round(peak_gb, 2), "eval_rows": last["eval/rows"]}
    for name in ("reward", "reward_stderr", "decision_accuracy", "error_ratio", "format", "similarity"):
        stages = [lines[0].get(f"base/{name}"), first.get(f"eval/{name}"), last.get(f"eval/{name}")]
        if known := [round(it, 3) for it in stages if it is not None]:
            result[name] = known
    targets, gains = TARGETS | STRICTER.get(task, {}), gains_and_errors(first, last)
    result["gains"] = {name: [round(it, 3) for it in pair] for name, pair in gains.items()}
    met = [
        gains["reward"][0] >= targets["gain"],
        all(gain > MIN_STANDARD_ERRORS * error for gain, error in gains.values()),
        last["eval/rows"] >= MIN_EVAL_ROWS and last.get("eval/decision_accuracy", 0) >= targets["decision_accuracy"],
        seconds <= targets["seconds"] and peak_gb < targets["gb"],
    ]
    return result | {"meets_targets": all(met)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="learn2ask")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the profiles are tuned on seed 0")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    results = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            output = (arguments.keep or Path(folder)) / f"{arguments.task}-seed-{seed}"
            results.append(measure(arguments.task, seed, arguments.settings, output))
        print(json.dumps(results[-1]), flush=True)
    return 0 if all(result["meets_targets"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Does `make run` learn, and in what time and memory?

    python benchmarks/learning.py [--seeds 0 1 2] [SETTING=VALUE ...]

Prints a JSON line for each seed. Exits 1 unless every seed meets the targets below.
"""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MAX_SECONDS, MAX_GB, MIN_GAIN, MIN_ACCURACY = 600, 8, 1.0, 0.85
LOAD = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"


def memory_gb(root):
    """Resident memory over the process tree. They share the same libraries, so only the largest share counts."""
    infos = []
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                infos.append(process.memory_info())
    shared = [getattr(info, "shared", 0) for info in infos]
    return (sum(info.rss for info in infos) - sum(shared) + max(shared, default=0)) / 1e9


def measure(seed, settings, output):
    words = shlex.join(["profile=cpu", f"seed={seed}", f"output={output}", *settings])
    started, peak_gb = time.monotonic(), 0.0
    run = psutil.Popen(["make", "run", f"ARGS={words}"], cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL)
    while run.poll() is None:
        peak_gb = max(peak_gb, memory_gb(run))
        with contextlib.suppress(psutil.TimeoutExpired):
            run.wait(0.5)
    seconds = time.monotonic() - started
    if run.returncode:
        raise SystemExit(f"The run failed with status {run.returncode}.")
    subprocess.run([sys.executable, "-c", LOAD, output / "final" / "policy"], check=True)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (line for line in lines if "eval/reward" in line)
    result = {"seed": seed, "seconds": round(seconds), "peak_gb": round(peak_gb, 2), "eval_rows": last["eval/rows"]}
    for name in ("reward", "reward_stderr", "decision_accuracy"):
        result[name] = [round(line[f"eval/{name}"], 3) for line in (first, last)]
    learned = last["eval/reward"] - first["eval/reward"] >= MIN_GAIN and last["eval/decision_accuracy"] >= MIN_ACCURACY
    return result | {"meets_targets": learned and seconds <= MAX_SECONDS and peak_gb < MAX_GB}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    results = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(seed, arguments.settings, (arguments.keep or Path(folder)) / f"seed-{seed}"))
        print(json.dumps(results[-1]), flush=True)
    return 0 if all(result["meets_targets"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

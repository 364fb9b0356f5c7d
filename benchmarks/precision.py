"""Does bf16 learn as fp32 does? It trains examples/brevity.py in both, on each seed.

    python -m benchmarks.precision [--seeds 0 1 2 3 4] [SETTING=VALUE ...]

Prints a JSON line for each run. Exits 1 unless bf16 keeps 85% of fp32's mean gain.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from benchmarks.speed.bench import ROOT, Bench

PROMPTS, GROUP_SIZE, NEW_TOKENS, STEPS, LR, LAST_STEPS = 4, 4, 16, 20, 2e-5, 5
TASK, QUESTIONS = ROOT / "examples/brevity.py", ROOT / "examples/questions.jsonl"
TARGET = 0.85


def train(bench, *words):
    rows = list(islice(cycle(map(json.loads, QUESTIONS.read_text().splitlines())), STEPS * PROMPTS))
    own = [f"batch.prompts={PROMPTS}", f"batch.group_size={GROUP_SIZE}", f"steps={STEPS}", f"models.policy.lr={LR}"]
    return bench.run(rows, *own, f"models.policy.sampling.max_tokens={NEW_TOKENS}", *words, task=TASK)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("settings", nargs="*")
    arguments, gains = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(repeats=1, output=Path(folder), settings=arguments.settings, sizes=[])
        for seed in arguments.seeds:
            for dtype in ("bfloat16", "float32"):
                run = train(bench, f"models.policy.dtype={dtype}", f"seed={seed}")
                rewards = [line["policy/reward"] for line in run.steps]
                first, last = rewards[0], fmean(rewards[-LAST_STEPS:])
                gains[dtype].append(last - first)
                gap = fmean(line["policy/logprob_gap"] for line in run.steps)
                print(json.dumps({"seed": seed, "dtype": dtype, "first": first, "last": last, "gap": gap}), flush=True)
    means = {dtype: fmean(each) for dtype, each in gains.items()}
    print(json.dumps({"mean_gain": means, "kept": means["bfloat16"] / means["float32"]}))
    return 0 if means["bfloat16"] >= TARGET * means["float32"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main())

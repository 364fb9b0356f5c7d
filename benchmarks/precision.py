"""Checks that a run learns as much in bf16 as in fp32, by training examples/brevity.py in both with each seed.

    python -m benchmarks.precision [--seeds 0 1 2 3 4] [SETTING=VALUE ...]

It prints a JSON line for each run, and exits with status 1 unless bf16 keeps 85% of fp32's mean gain in reward.
"""

import argparse
import json
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from benchmarks import ROOT
from benchmarks.speed.bench import Bench

TASK = ROOT / "examples/brevity.py"
QUESTIONS_FILE = ROOT / "examples/questions.jsonl"
PROMPTS = 4
GROUP_SIZE = 4
NEW_TOKENS = 16
STEPS = 20
LEARNING_RATE = 2e-5
LAST_STEPS = 5  # A run's final reward is the mean over this many steps.
MIN_SHARE_OF_GAIN = 0.85


def train(bench, dtype, seed):
    """Runs the task, and returns the metrics of each step."""
    questions = [json.loads(line) for line in QUESTIONS_FILE.read_text().splitlines()]
    rows = list(islice(cycle(questions), STEPS * PROMPTS))  # The questions repeat until there are enough.
    words = [
        f"batch.prompts={PROMPTS}",
        f"batch.group_size={GROUP_SIZE}",
        f"steps={STEPS}",
        f"models.policy.lr={LEARNING_RATE}",
        f"models.policy.sampling.max_tokens={NEW_TOKENS}",
        f"models.policy.dtype={dtype}",
        f"seed={seed}",
    ]
    return bench.run(rows, *words, task=TASK).steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()

    gains_by_dtype = {"bfloat16": [], "float32": []}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(repeats=1, output=Path(folder), settings=arguments.settings, sizes=[])
        for seed in arguments.seeds:
            for dtype, gains in gains_by_dtype.items():
                steps = train(bench, dtype, seed)
                first_reward = steps[0]["policy/reward"]
                last_reward = fmean(metrics["policy/reward"] for metrics in steps[-LAST_STEPS:])
                gains.append(last_reward - first_reward)
                logprob_gap = fmean(metrics["policy/logprob_gap"] for metrics in steps)  # Of engine and learner.
                result = {"seed": seed, "dtype": dtype, "first": first_reward, "last": last_reward, "gap": logprob_gap}
                print(json.dumps(result), flush=True)

    mean_gains = {dtype: fmean(gains) for dtype, gains in gains_by_dtype.items()}
    print(json.dumps({"mean_gain": mean_gains, "kept": mean_gains["bfloat16"] / mean_gains["float32"]}))
    has_fp32_learned = mean_gains["float32"] > 0
    has_bf16_kept_up = mean_gains["bfloat16"] >= MIN_SHARE_OF_GAIN * mean_gains["float32"]
    return 0 if has_fp32_learned and has_bf16_kept_up else 1


if __name__ == "__main__":
    sys.exit(main())

"""Measures how busy a run keeps a judge that is its bottleneck.

    python -m benchmarks.judge [--steps 8] [SETTING=VALUE ...]

The judge is a scripted server. It takes 2 s for each call, and has 64 *slots*: it refuses more calls than that at once.
The policy is a tiny random model. The exit status is 1 unless the slots are at least 80% in use, from the first step's
first call to the end of the last call.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.judge import Answer, ScriptedJudge
from tests.support.local import write_lines

SECONDS_PER_CALL = 2
SLOTS = 64
MIN_BUSY_SHARE = 0.8


def train(judge_url, steps, user_settings):
    """Runs examples/polite.py, which asks the judge for a score from 0 to 3 for each reply."""
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        rows_file = write_lines(folder / "rows.jsonl", [{"messages": f"question {number}"} for number in range(1000)])
        model_folder = save(tiny_model(), folder / "model")
        settings = [
            f"task={ROOT / 'examples/polite.py'}",
            f"data.train={rows_file}",
            "profile=cpu",
            f"models.policy.path={model_folder}",
            "models.policy.sampling.max_tokens=16",
            f"models.judge.url={judge_url}",
            f"models.judge.concurrency={SLOTS}",
            f"output={folder / 'run'}",
            f"steps={steps}",
            "batch.prompts=32",
            "batch.group_size=5",
            "staleness=1",
            "eval.every=0",
        ]
        subprocess.run([sys.executable, "-m", "raylrl.run", *settings, *user_settings], check=True, stdout=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()

    served_requests = []
    with ScriptedJudge() as judge:

        def answer(request):
            if judge.active > SLOTS:  # This request counts among the active ones.
                return Answer("too many at once", status=429)
            served_requests.append(request)
            return Answer(json.dumps({"polite": len(served_requests) % 4}), delay_s=SECONDS_PER_CALL)

        judge.script = answer
        train(judge.url, arguments.steps, arguments.settings)
        judge.shutdown()

    # The very first call is left out. It is the run's trial of the judge, which comes before the models load.
    arrival_times = judge.times[1:]
    served_calls = len(served_requests) - 1
    seconds = arrival_times[-1] + SECONDS_PER_CALL - arrival_times[0]
    busy_share = served_calls * SECONDS_PER_CALL / (SLOTS * seconds)
    result = {
        "calls": len(served_requests),
        "refused": len(arrival_times) - served_calls,
        "seconds": round(seconds, 1),
        "busy": round(busy_share, 3),
    }
    print(json.dumps(result))
    return 0 if busy_share >= MIN_BUSY_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())

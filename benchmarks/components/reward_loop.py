"""Times the commands for working on a reward, and exits with status 1 unless each is within its target.

    python -m benchmarks.reward_loop

It times `raylrl try` from a cold start, the new scores after an edit under `watch=true`, and `raylrl score` on the
samples of an evaluation.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ROOT

MAX_SECONDS = {"try_s": 20, "edit_s": 3, "score_s": 4}
RAYLRL = (sys.executable, "-m", "raylrl")
PIPED_OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def wait_until_watching(process):
    """Returns once `raylrl try watch=true` has printed its scores, and says that it waits for an edit."""
    for line in process.stdout:
        if line.startswith("Watching"):
            return
    raise SystemExit("raylrl try ended by itself.")


def measure(folder):
    """Returns the three times, under the keys of MAX_SECONDS."""
    reward_file = Path(shutil.copy(ROOT / "examples/rewards.py", folder))
    settings = ["task=prompts", f"data.train={ROOT / 'examples/small_sums.jsonl'}", f"reward={reward_file}:correct"]
    seconds = {}

    started_at = time.monotonic()
    with subprocess.Popen([*RAYLRL, "try", *settings, "watch=true"], **PIPED_OUTPUT) as process:
        wait_until_watching(process)
        seconds["try_s"] = time.monotonic() - started_at

        reward_file.write_text(reward_file.read_text().replace("float(last_number", "2 * float(last_number"))
        started_at = time.monotonic()
        wait_until_watching(process)
        seconds["edit_s"] = time.monotonic() - started_at
        process.terminate()

    samples_folder = Path(folder, "samples")
    subprocess.run(
        [*RAYLRL, "eval", *settings, "eval.samples=4", f"output={samples_folder}"], check=True, **PIPED_OUTPUT
    )
    started_at = time.monotonic()
    subprocess.run([*RAYLRL, "score", f"replies={samples_folder}"], check=True, **PIPED_OUTPUT)
    seconds["score_s"] = time.monotonic() - started_at
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(folder)
    print(json.dumps({name: round(value, 1) for name, value in seconds.items()}))
    return 0 if all(seconds[name] <= limit_s for name, limit_s in MAX_SECONDS.items()) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times `raylrl try` from cold, an edit under watch=true, and `raylrl score` on a run's samples.

Exits with status 1 unless each is within its target: python -m benchmarks.reward_loop
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
TARGETS_S = {"try_s": 20, "edit_s": 3, "score_s": 4}
RAYLRL = sys.executable, "-m", "raylrl"


def until_watching(process):
    for line in process.stdout:
        if line.startswith("Watching"):
            return time.monotonic()
    raise SystemExit("raylrl try ended by itself.")


def measure(folder):
    reward = Path(shutil.copy(EXAMPLES / "rewards.py", folder))
    words = "task=prompts", f"data.train={EXAMPLES / 'small_sums.jsonl'}", f"reward={reward}:correct"
    pipes, started = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}, time.monotonic()
    with subprocess.Popen([*RAYLRL, "try", *words, "watch=true"], **pipes) as process:
        found = {"try_s": until_watching(process) - started}
        reward.write_text(reward.read_text().replace("float(last_number", "2 * float(last_number"))
        saved = time.monotonic()
        found["edit_s"] = until_watching(process) - saved
        process.terminate()
    subprocess.run([*RAYLRL, "eval", *words, "eval.samples=4", f"output={folder}/samples"], check=True, **pipes)
    started = time.monotonic()
    subprocess.run([*RAYLRL, "score", f"replies={folder}/samples"], check=True, **pipes)
    return found | {"score_s": time.monotonic() - started}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(folder)
    print(json.dumps({name: round(it, 1) for name, it in seconds.items()}))
    sys.exit(any(seconds[name] > it for name, it in TARGETS_S.items()))

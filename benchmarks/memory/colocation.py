"""The peak memory of a real run on this CPU, with and without turns, beside what `raylrl check` predicts for its roles.

    scripts/loopback python -m benchmarks.colocation [SETTING=VALUE ...]

It adds up the resident sizes of the learner and the engine, twenty times a second. Exits 1 unless turns lower that
peak, and both predictions are within 15%.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from raylrl.commands.arguments import load_job
from raylrl.sizing.memory import peak_on_cpus_gb

TOLERANCE, POLL_S, TOKENS = 0.15, 0.05, 384
POLICY = "dtype=float32", f"max_model_len={TOKENS}", f"learner.micro_batch_tokens={TOKENS}", "sampling.max_tokens=16"
WORDS = [f"task={Path(__file__).parents[1] / 'fixtures/random_reward.py'}", "profile=cpu"]
WORDS += ["steps=3", "kl.coef=0", "eval.every=0"]
WORDS += ["batch={prompts: 3, group_size: 4}", "checkpoint.every=0", "models.policy.engine_kwargs.max_num_seqs=12"]
WORDS += [f"models.policy.{it}" for it in POLICY]


def roles_gb(run, known):
    """Of Ray's actors, only the roles load torch. Ray Train's controller does too, and is left out."""
    total = 0
    for process in run.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if process not in known and process.name().startswith(("ray::RayTrainW", "ray::Service", "ray::The ")):
                known |= {process} if "libtorch" in Path(f"/proc/{process.pid}/maps").read_text() else set()
            total += process.memory_info().rss if process in known else 0
    return total / 2**30


def measure(words):
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps({"messages": f"{n} " + "word " * 280}) + "\n" for n in range(9)))
        words = [*words, f"data.train={rows}", f"output={folder}/run"]
        run, peak_gb, known = psutil.Popen([sys.executable, "-m", "raylrl.run", *words], stdout=sys.stderr), 0, set()
        while run.poll() is None:
            peak_gb = max(peak_gb, roles_gb(run, known))
            with contextlib.suppress(psutil.TimeoutExpired):
                run.wait(POLL_S)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, words)
        return peak_gb, peak_on_cpus_gb(load_job(words, lambda: 0))


if __name__ == "__main__":
    found = {it: measure([*WORDS, *sys.argv[1:], f"colocate={it}"]) for it in ("false", "true")}
    for colocate, (measured, predicted) in found.items():
        print(
            json.dumps({"colocate": colocate, "measured_gb": round(measured, 2), "predicted_gb": round(predicted, 2)})
        )
    is_close = all(abs(predicted / measured - 1) <= TOLERANCE for measured, predicted in found.values())
    sys.exit(not (is_close and found["true"][0] < found["false"][0]))

"""Measures the peak memory of a real run on this CPU, with and without colocation, beside `raylrl check`'s prediction.

    scripts/loopback python -m benchmarks.colocation [SETTING=VALUE ...]

Under colocation, the learner and the engine take turns, and each frees memory while the other works. The program adds
up the resident sizes of both, twenty times a second. It exits with status 1 unless colocation lowers the peak of that
sum, and both predictions are within 15%.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks import ROOT
from raylrl.commands.arguments import load_job
from raylrl.sizing.memory import peak_gb_of_cpu_roles

TOLERANCE = 0.15
POLL_S = 0.05
CONTEXT_TOKENS = 384
PROMPT_WORDS = 280
ROW_COUNT = 9
SETTINGS = [
    f"task={ROOT / 'benchmarks/fixtures/random_reward.py'}",
    "profile=cpu",
    "steps=3",
    "kl.coef=0",
    "eval.every=0",
    "batch={prompts: 3, group_size: 4}",
    "checkpoint.every=0",
    "models.policy.engine_kwargs.max_num_seqs=12",
    "models.policy.dtype=float32",
    f"models.policy.max_model_len={CONTEXT_TOKENS}",
    f"models.policy.learner.micro_batch_tokens={CONTEXT_TOKENS}",
    "models.policy.sampling.max_tokens=16",
]
# Ray titles the process of a learner's worker with the first of these, and an engine's with one of the others.
ACTOR_TITLES = ("ray::RayTrainW", "ray::Service", "ray::The ")


def holds_a_model(process):
    """Returns whether the process is a learner's worker or an engine: an actor of raylrl that has loaded torch.

    Ray Train's controller loads torch too, and is left out by its title.
    """
    return process.name().startswith(ACTOR_TITLES) and "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def measure_peak_gb(settings):
    """Runs raylrl, and returns the peak of the summed resident sizes of its learner and its engine."""
    run = psutil.Popen([sys.executable, "-m", "raylrl.run", *settings], stdout=sys.stderr)
    model_processes = set()  # They are remembered, since `holds_a_model` is too slow to ask each time.
    peak_bytes = 0
    while run.poll() is None:
        resident_bytes = 0
        for process in run.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):  # The process has just ended.
                if process in model_processes or holds_a_model(process):
                    model_processes.add(process)
                    resident_bytes += process.memory_info().rss
        peak_bytes = max(peak_bytes, resident_bytes)
        with contextlib.suppress(psutil.TimeoutExpired):
            run.wait(POLL_S)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, settings)
    return peak_bytes / 2**30


def measure_and_predict_gb(settings):
    """Returns the measured and the predicted peak of a run on long prompts."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"messages": f"{number} " + "word " * PROMPT_WORDS} for number in range(ROW_COUNT)]
        rows_file = Path(folder, "rows.jsonl")
        rows_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [*settings, f"data.train={rows_file}", f"output={folder}/run"]
        measured_gb = measure_peak_gb(settings)
        predicted_gb = peak_gb_of_cpu_roles(load_job(settings, count_gpus=lambda: 0))
    return measured_gb, predicted_gb


def main(user_settings):
    peak_gb_by_colocate = {}
    are_predictions_close = True
    for colocate in ("false", "true"):
        measured_gb, predicted_gb = measure_and_predict_gb([*SETTINGS, *user_settings, f"colocate={colocate}"])
        result = {"colocate": colocate, "measured_gb": round(measured_gb, 2), "predicted_gb": round(predicted_gb, 2)}
        print(json.dumps(result), flush=True)
        peak_gb_by_colocate[colocate] = measured_gb
        if abs(predicted_gb / measured_gb - 1) > TOLERANCE:
            are_predictions_close = False
    saves_memory = peak_gb_by_colocate["true"] < peak_gb_by_colocate["false"]
    return 0 if are_predictions_close and saves_memory else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""What every benchmark gets: the user's choices, and a way to time `raylrl run` as a process."""

import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

from benchmarks.learning import peak_memory_gb
from raylrl.cluster.resources import run_resources, total_gpus
from raylrl.commands.arguments import load_job
from raylrl.sizing.fitting import fit_to_gpus

ROOT = Path(__file__).parents[2]
RANDOM_REWARD = ROOT / "benchmarks/fixtures/random_reward.py"
BASE = "profile=cpu", "kl.coef=0", "eval.every=0", "checkpoint.every=0"


@dataclass(frozen=True)
class Run:
    steps: list[dict]
    peak_gb: float
    wall_s: float | None = None
    """Of the whole process, with its start and its end."""

    def seconds(self, part="step"):
        return [line[f"time/{part}_s"] for line in self.steps]

    def per_second(self, figure):
        """Over all steps, as overlap makes long and short ones alternate."""
        return sum(line[figure] for line in self.steps) / sum(self.seconds())

    def idle(self):
        pools = [key for key in self.steps[0] if key.startswith("time/idle/")]
        shares = {it.removeprefix("time/idle/"): fmean([s[it] for s in self.steps], self.seconds()) for it in pools}
        shares["learner"] = 1 - self.per_second("time/learn_s")
        return {f"{role}_idle": it for role, it in shares.items()}


@dataclass
class Bench:
    repeats: int
    output: Path
    settings: list[str]
    """They go over the `cpu` profile, in each run."""
    sizes: list[int]
    """The numbers of engines and of learner workers in the grid."""
    seeds: int = 1

    def job(self, *words):
        return load_job([f"task={RANDOM_REWARD}", *BASE, *self.settings, *words], lambda: 0)

    @cached_property
    def chat(self):
        return self.job().chat("policy")

    def gpus(self, *words):
        return total_gpus(run_resources(fit_to_gpus(self.job(*words))))

    def rates(self, run, *words):
        """Only tokens that got a loss count. A machine without GPUs is one device."""
        rate = run.per_second("policy/tokens_trained")
        return {"tokens_per_s": rate, "per_device": rate / (self.gpus(*words) or 1)}

    def timed(self, work, steps, *words, staleness=0, **options):
        """`steps` count. Before them the pipeline fills, and after them the last steps find their replies ready."""
        first, total = 1 + staleness, steps + 1 + 2 * staleness
        words = *work.settings(), f"staleness={staleness}", f"steps={total}", *words
        run = self.run(work.rows(self.chat, total), *words, **options)
        return Run(run.steps[first : first + steps], run.peak_gb)

    def run(self, rows, *words, task=RANDOM_REWARD, module="raylrl", timeline=None, held_out=None):
        with tempfile.TemporaryDirectory(dir=self.output) as folder:
            output, file = Path(folder, "run"), write_rows(Path(folder, "train.jsonl"), rows)
            own = f"task={task}", f"data.train={file}", f"output={output}", f"timeline={bool(timeline)}"
            if held_out:
                own += (f"data.eval={write_rows(Path(folder, 'eval.jsonl'), held_out)}",)
            costs = _costs("-m", module, "run", *BASE, *self.settings, *own, *words)
            if timeline:
                shutil.copy(output / "timeline.json", self.output / timeline)
            return Run([json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()], *costs)

    def peer(self, script, rows, **arguments):
        with tempfile.TemporaryDirectory() as folder:
            files = {"rows": str(write_rows(Path(folder, "rows.jsonl"), rows)), "result": f"{folder}/result.json"}
            words = json.dumps({"model": self.job().settings.models["policy"].path, **files, **arguments})
            costs = _costs(Path(__file__).parent / "peers" / script, words)
            return Run(json.loads(Path(files["result"]).read_text()), *costs)


def _costs(*arguments):
    """Runs Python with these. Returns its peak memory in GB, and its seconds."""
    started = time.monotonic()
    return peak_memory_gb([sys.executable, *arguments]), time.monotonic() - started


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def spread(seconds):
    return {"median_s": median(seconds), "fastest_s": min(seconds), "slowest_s": max(seconds)}

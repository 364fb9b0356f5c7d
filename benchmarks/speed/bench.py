"""`Bench`, which every speed benchmark gets: the user's choices, and ways to time a trainer as a process of its own.

A *word* is one `SETTING=VALUE` argument of raylrl's command line. A *job* is a task with its resolved settings. A
*peer* is another trainer that raylrl is compared with, such as TRL.
"""

import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

from benchmarks import ROOT
from benchmarks.learning import run_for_peak_memory_gb
from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.sizing.fitting import fit_to_gpus

RANDOM_REWARD_TASK = ROOT / "benchmarks/fixtures/random_reward.py"
PEERS_FOLDER = ROOT / "benchmarks/speed/peers"
BASE_WORDS = ("profile=cpu", "kl.coef=0", "eval.every=0", "checkpoint.every=0")
IDLE_METRIC_PREFIX = "time/idle/"


@dataclass(frozen=True)
class Run:
    """What was measured in one run of raylrl or of a peer."""

    steps: list[dict]
    """The lines of the run's metrics.jsonl."""
    peak_gb: float
    wall_s: float | None = None
    """The time of the whole process, with its start and its end. It is None if `steps` are only some of the run's."""

    def seconds(self, part="step"):
        """Returns how long a part of the step took, such as "learn", in each step."""
        return [metrics[f"time/{part}_s"] for metrics in self.steps]

    def per_second(self, metric):
        """Returns the metric's total over the time of all steps together, as long and short ones may alternate."""
        return sum(metrics[metric] for metrics in self.steps) / sum(self.seconds())

    def idle_shares(self):
        """Returns the share of the time for which each model and the learner was idle, as in {"judge_idle": 0.1}."""
        shares = {}
        for metric in self.steps[0]:
            if metric.startswith(IDLE_METRIC_PREFIX):
                name = metric.removeprefix(IDLE_METRIC_PREFIX)
                shares[f"{name}_idle"] = fmean([metrics[metric] for metrics in self.steps], weights=self.seconds())
        shares["learner_idle"] = 1 - self.per_second("time/learn_s")
        return shares


@dataclass
class Bench:
    repeats: int
    """How many steps or starts count in each case."""
    output: Path
    settings: list[str]
    """The user's words, which override the `cpu` profile in each run."""
    sizes: list[int]
    """The numbers of engines, and of learner workers, that the `grid` benchmark tries."""
    seeds: int = 1
    """How many seeds the `time_to_reward` benchmark trains with."""

    def job(self, *words):
        """Returns the job that a run with these further words would have."""
        return load_job([f"task={RANDOM_REWARD_TASK}", *BASE_WORDS, *self.settings, *words], count_gpus=lambda: 0)

    @cached_property
    def chat(self):
        """The policy's tokenizer and chat template."""
        return self.job().chat("policy")

    def gpus(self, *words):
        """Returns how many GPUs a run with these further words would reserve."""
        planned_job = fit_to_gpus(self.job(*words))
        return total_gpus(training_run_resources(planned_job))

    def token_rates(self, run, *words):
        """Returns how many tokens got a loss each second, in all and on each device. `words` are those of the run."""
        tokens_per_s = run.per_second("policy/tokens_trained")
        devices = self.gpus(*words) or 1  # A machine without GPUs counts as one device.
        return {"tokens_per_s": tokens_per_s, "per_device": tokens_per_s / devices}

    def time_steps(self, work, steps, *words, staleness=0, **run_options):
        """Runs raylrl with the same `Work` in every step, and returns a `Run` that has `steps` typical steps.

        The run makes further steps, which are left out. In the first ones the pipeline fills, and the last ones find
        their replies ready. `run_options` go to `run`.
        """
        steps_before = 1 + staleness
        steps_after = staleness
        total_steps = steps_before + steps + steps_after
        rows = work.rows(self.chat, total_steps)
        run = self.run(rows, *work.words(), f"staleness={staleness}", f"steps={total_steps}", *words, **run_options)
        return Run(run.steps[steps_before : steps_before + steps], run.peak_gb)

    def run(self, rows, *words, task=RANDOM_REWARD_TASK, module="raylrl", timeline=None, held_out=None):
        """Runs `python -m MODULE run` on the rows, and returns all of its steps.

        `timeline` is a file name under which to keep the run's timeline. `held_out` are rows to evaluate on.
        """
        with tempfile.TemporaryDirectory(dir=self.output) as folder:
            run_folder = Path(folder, "run")
            train_file = write_rows(Path(folder, "train.jsonl"), rows)
            command = ["-m", module, "run", *BASE_WORDS, *self.settings, f"task={task}", f"data.train={train_file}"]
            command += [f"output={run_folder}", f"timeline={bool(timeline)}"]
            if held_out:
                eval_file = write_rows(Path(folder, "eval.jsonl"), held_out)
                command.append(f"data.eval={eval_file}")
            peak_gb, wall_s = _run_python(*command, *words)

            if timeline:
                shutil.copy(run_folder / "timeline.json", self.output / timeline)
            steps = [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]
        return Run(steps, peak_gb, wall_s)

    def run_peer(self, script, rows, **options):
        """Runs a script from the peers' folder on the rows, and returns all of its steps.

        The script gets one JSON object, which has the `options`, the `model`, the file of `rows`, and the file to which
        it must write its `result`: a list of lines like those of raylrl's metrics.jsonl.
        """
        model_path = self.job().settings.models["policy"].path
        with tempfile.TemporaryDirectory() as folder:
            rows_file = write_rows(Path(folder, "rows.jsonl"), rows)
            result_file = Path(folder, "result.json")
            request = {"model": model_path, "rows": str(rows_file), "result": str(result_file), **options}
            peak_gb, wall_s = _run_python(PEERS_FOLDER / script, json.dumps(request))
            return Run(json.loads(result_file.read_text()), peak_gb, wall_s)


def _run_python(*arguments):
    """Runs Python with these arguments. Returns the peak memory of its processes in GB, and the seconds it took."""
    started_at = time.monotonic()
    peak_gb = run_for_peak_memory_gb([sys.executable, *arguments])
    return peak_gb, time.monotonic() - started_at


def write_rows(file, rows):
    """Writes the rows as JSON lines, and returns `file`."""
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def time_columns(seconds):
    """Returns the columns that describe several timings of the same thing."""
    return {"median_s": median(seconds), "fastest_s": min(seconds), "slowest_s": max(seconds)}

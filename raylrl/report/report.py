"""Logs what each stage of a run has measured: to the run folder, to Prometheus and to the screen.

An episode is all that one row produced. A "pool" is the replicas that serve one model. The "timeline" is an optional
trace file of who worked when.

A `Job` is the task with its settings. A "frozen" model is any model that is not being trained, such as a judge. The
"warm-up" is supervised training before RL. The "plan" is the sizing that is worked out before a run starts. Stages
other than the "main stage", which is RL, SFT or DPO, count their steps under keys of their own.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from raylrl.console import say
from raylrl.filesystem import base_name
from raylrl.records import BusySpans, Episode, Metrics, Reply, Usage
from raylrl.report.metrics import episode_metrics, policy_metrics, source_metrics, usage_summary, with_episode_counters
from raylrl.report.page.document import PageWriter
from raylrl.report.progress import Progress
from raylrl.report.prometheus import PrometheusRunMetrics
from raylrl.report.timeline import idle_metrics, replica_trace_lines, trace_line
from raylrl.report.tracker import sending_to_wandb
from raylrl.store.checkpoints import MAIN_STAGE, STEP_KEY_BY_STAGE, StageName
from raylrl.store.folder import settings_types_by_source
from raylrl.store.output import Output
from raylrl.store.run import Run

PHASE_TITLES = {"wait": "Sampling and judging", "learn": "Learning", "sync": "Sending weights"}
MAX_TRUNCATED_SHARE = 0.5  # If a larger share of a policy's replies is cut off in a step, the user is warned.
# An evaluation prints the metrics of all its rows, such as "reward", and three of each set, such as "math/pass@4".
HEADLINE_NAME = re.compile(r"[^/]+(/(reward|loss|pass@\d+))?")


class PhaseSpan(NamedTuple):
    """When a phase of a step ran, in seconds since the epoch."""

    title: str
    start: float
    end: float


@contextmanager
def updating_page_and_wandb(output: Output) -> Iterator[None]:
    """Keeps report.html and Weights & Biases up to date with the run folder, for as long as the `with` block lasts."""
    run_name = base_name(output.destination)
    with sending_to_wandb(output.settings.wandb, output.local_folder, run_name), PageWriter(output).running():
        yield


class Report:
    """Whatever is passed to a `log_*` method reaches metrics.jsonl, and from there the page and Weights & Biases."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._run = run
        self._folder = run.folder
        self._policies = run.job.task.policies
        self.progress = progress
        self.steps_done = 0
        """The number of the last RL step that this report has logged."""
        self._total_steps = 0
        self._step_durations_s: list[float] = []
        # These two fields describe the step in progress.
        self._phase_spans: list[PhaseSpan] = []
        self._phase_metrics: dict[str, float] = {}

        self._total_usage_by_model: dict[str, Usage] = defaultdict(Usage)
        self._has_warned_of_unscored = False
        self._policies_warned_of_truncation: set[str] = set()
        self._prometheus = PrometheusRunMetrics()
        self.start_step_clock()

    def record_run_start(self, steps: int, row_counts: Mapping[str, int]) -> None:
        """Writes the run's settings to its folder, once its steps and rows are known, and says where that is."""
        self._total_steps = steps
        say(f"Writing to {self._run.output.destination}")
        job = self._run.job
        metadata = {**row_counts, "steps": steps}
        chosen_by_user = job.user_settings  # These are the settings without any defaults.
        # These say which settings of a data source are secrets to mask.
        settings_class_by_source = settings_types_by_source(job)
        self._folder.write_settings(job.settings, metadata, chosen_by_user, settings_class_by_source)
        if self._run.settings.checkpoint.every:
            self._run.say_how_to_resume()

    def start_step_clock(self) -> None:
        """Starts to time the first RL step."""
        self._step_started_at = time.monotonic()
        self._idle_measured_at = time.time()  # Busy spans come from other processes, so they use the wall clock.

    @contextmanager
    def timed_phase(self, phase: str) -> Iterator[None]:
        """Shows that the run is in a phase of `PHASE_TITLES`. Its duration becomes the step's metric time/PHASE_s."""
        title = PHASE_TITLES[phase]
        self.progress.show_phase(title, is_routine=True)
        started_at = time.monotonic()
        started_since_epoch = time.time()
        yield
        self._phase_metrics[f"time/{phase}_s"] = time.monotonic() - started_at
        self._phase_spans.append(PhaseSpan(title, started_since_epoch, time.time()))

    def idle_metrics(self, busy: BusySpans) -> dict[str, float]:
        """Returns the share of time in which each pool was idle, since the last call of this method.

        `busy` has the spans of time in which each replica had a request. They also go into the timeline, if it is on.
        """
        began = self._idle_measured_at
        ended = time.time()
        self._idle_measured_at = ended
        if self._run.settings.timeline:
            self._folder.add_events(replica_trace_lines(busy))
        return idle_metrics(busy, began, ended)

    def log_supervised(self, stage: StageName, step: int, metrics: Mapping[str, float]) -> None:
        """Logs a step of the warm-up, of a reward model's training, or of an SFT or DPO run."""
        if stage == MAIN_STAGE:  # The steps of SFT and DPO are timed and shown as RL's are.
            step_s = self._end_step(step)
            metrics = {"time/step_s": step_s, **metrics}
            self._prometheus.set_gauges(metrics)
            self.progress.show_step(
                step, self._total_steps, self._mean_over_policies(metrics, "loss"), step_s, name="loss"
            )
        self._folder.add_metrics({STEP_KEY_BY_STAGE[stage]: step, **metrics})

    def log_outage(self, step: int, episodes: Sequence[Episode], cause: str) -> None:
        """Says that a judge's outage keeps the step from training, and marks all of its replies as dropped."""
        say(f"Step {step} makes no update, because {cause}.")
        for episode in episodes:
            for reply in episode.replies:
                if not reply.dropped:
                    reply.dropped = "unscored" if reply.reward is None else "judge outage"

    def log_step(self, step: int, measured: Mapping[str, float], episodes: Sequence[Episode]) -> Metrics:
        """Logs an RL step's samples and metrics. Returns `measured` with the times and the episodes' own metrics."""
        self._folder.add_samples(step, episodes)
        phase_metrics = self._end_phases(step)
        step_s = self._end_step(step)

        metrics: Metrics = {"step": step, "time/step_s": step_s, **episode_metrics(episodes)}
        metrics |= source_metrics(episodes, self._policies)
        estimated_step_s = self._run.job.estimated_step_s
        if estimated_step_s:
            metrics["time/estimated_step_s"] = estimated_step_s
        # A task names its own metrics and counters. One whose name is taken already gets another name.
        for name in self._policies:
            metrics |= policy_metrics(name, episodes, step, taken=[*metrics, *measured])
        metrics = with_episode_counters({**metrics, **phase_metrics, **measured}, episodes)

        self._folder.add_metrics(metrics)
        self._prometheus.set_gauges(metrics)
        self.progress.show_step(step, self._total_steps, self._mean_over_policies(metrics, "reward"), step_s)
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)
        self._warn_of_truncation(metrics)
        return metrics

    def log_eval(self, step: int, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        """Logs an evaluation's metrics and any samples, and prints its main figures."""
        if episodes:
            self._folder.add_samples(step, episodes, kind="eval")
        self._folder.add_metrics({"step": step, **metrics})
        self._prometheus.set_gauges(metrics)
        say(f"Evaluation at step {step}: {_headlines(metrics)}")
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)

    def log_base_eval(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        """Logs the evaluation before the warm-up, with its metrics under base/ in place of eval/.

        Rewards are left out, as they may need a reward model that is trained later.
        """
        base_metrics = {}
        for name, value in metrics.items():
            if "reward" not in name:
                base_metrics[name.replace("eval/", "base/", 1)] = value
        self._folder.add_samples(step=0, episodes=episodes, kind="base")
        self._folder.add_metrics({"warmup_step": 0, **base_metrics})
        say(f"Evaluation before the warm-up: {_headlines(base_metrics)}")
        self._add_usage(episodes)

    def say_totals(self) -> None:
        """Prints how long a step took against the plan's estimate, and each frozen model's calls and tokens."""
        estimated_s = self._run.job.estimated_step_s
        if estimated_s and self._step_durations_s:
            median_s = median(self._step_durations_s)
            say(f"A step took {median_s:.3g} s in the median. The plan estimated {estimated_s:.3g} s.")
        for name, usage in self._total_usage_by_model.items():
            say(usage_summary(name, usage))

    def _end_phases(self, step: int) -> dict[str, float]:
        """Writes the step's phases to any timeline, and returns their durations as metrics."""
        spans = self._phase_spans
        phase_metrics = self._phase_metrics
        self._phase_spans = []
        self._phase_metrics = {}
        if self._run.settings.timeline:
            events = []
            for span in spans:
                events.append(
                    trace_line(role="driver", lane="steps", name=span.title, start=span.start, end=span.end, step=step)
                )
            self._folder.add_events(events)
        return phase_metrics

    def _end_step(self, step: int) -> float:
        """Returns the duration of the step that has just ended, and starts to time the next."""
        duration_s = time.monotonic() - self._step_started_at
        self._step_durations_s.append(duration_s)
        self._step_started_at += duration_s
        self.steps_done = step
        return duration_s

    def _mean_over_policies(self, metrics: Mapping[str, float | None], metric: str) -> float | None:
        """Returns the mean of POLICY/`metric` over the policies that have a value for it, or None if none has."""
        values = []
        for policy in self._policies:
            value = metrics.get(f"{policy}/{metric}")
            if value is not None:
                values.append(value)
        return fmean(values) if values else None

    def _add_usage(self, episodes: Sequence[Episode]) -> None:
        """Adds the episodes' use of frozen models to the run's totals, and prints any new notes on those models."""
        for episode in episodes:
            for model, usage in episode.usage.items():
                known_notes = self._total_usage_by_model[model].notes
                new_notes = [note for note in usage.notes if note not in known_notes]
                # The lists of latencies and of judged replies are left out, as they would grow throughout the run.
                self._total_usage_by_model[model] += replace(usage, latencies_s=[], judged_replies=[], notes=new_notes)
                for note in new_notes:
                    say(note)

    def _warn_of_truncation(self, metrics: Mapping[str, float | None]) -> None:
        """Warns, once for each policy, if most of its replies in a step were cut off."""
        for name in self._policies:
            share = metrics.get(f"{name}/truncated") or 0
            if share > MAX_TRUNCATED_SHARE and name not in self._policies_warned_of_truncation:
                self._policies_warned_of_truncation.add(name)
                say(f"{share:.0%} of the replies of {name} were cut off. Raise models.{name}.sampling.max_tokens.")

    def _warn_of_unscored(self, episodes: Sequence[Episode]) -> None:
        """Warns, once in a run, of the first reply that lacks a verdict or a reward."""
        if self._has_warned_of_unscored:
            return
        for episode in episodes:
            for reply in episode.replies:
                cause = _why_unscored(reply)
                if cause:
                    self._has_warned_of_unscored = True
                    say(f"Some replies have no verdict or no reward: {cause}. metrics.jsonl counts them from here on.")
                    return


def _why_unscored(reply: Reply) -> str | None:
    """Returns why the reply lacks a verdict or a reward, or None if that is no cause for a warning."""
    # A task may leave a reply unscored on purpose, for being cut off.
    lacks_reward = reply.reward is None and reply.dropped != "truncated"
    if not reply.judge_failure and not lacks_reward:
        return None
    for cause in (reply.judge_failure, reply.failure, reply.dropped):
        if cause and cause != "unscored":  # That word only repeats that there is no reward, and gives no cause.
            return cause
    return "the task set no finite reward"


def _headlines(metrics: Mapping[str, float | None]) -> str:
    """Returns an evaluation's main metrics as one line, without their prefix, as in "reward 0.52, rows 64"."""
    headlines = {}
    for full_name, value in metrics.items():
        _, _, name = full_name.partition("/")
        if value is not None and HEADLINE_NAME.fullmatch(name):
            headlines[name] = value
    return ", ".join(f"{name} {value:.4g}" for name, value in headlines.items())

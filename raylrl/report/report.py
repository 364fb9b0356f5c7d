"""Logs what each stage of a run has measured: to the run folder, to Prometheus and to the screen."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median

from raylrl.console import say
from raylrl.filesystem import last_name
from raylrl.records import BusySpans, Episode, Metrics, Reply, Usage
from raylrl.report.metrics import episode_metrics, policy_metrics, source_metrics, usage_summary, with_counters
from raylrl.report.page.document import PageWriter
from raylrl.report.progress import Progress
from raylrl.report.prometheus import RunMetrics
from raylrl.report.timeline import event, idle_metrics, replica_events
from raylrl.report.tracker import tracked
from raylrl.store.checkpoints import RL, STEP_KEYS, Stage
from raylrl.store.folder import source_types
from raylrl.store.output import Output
from raylrl.store.run import Run

PHASES = {"wait": "Sampling and judging", "learn": "Learning", "sync": "Sending weights"}


@contextmanager
def publishing(output: Output) -> Iterator[None]:
    """report.html and Weights & Biases follow the run folder in the background, for as long as this lasts."""
    with (
        tracked(output.settings.wandb, output.local_folder, last_name(output.destination)),
        PageWriter(output).running(),
    ):
        yield


class Report:
    """Whatever is passed to a `log_*` method reaches metrics.jsonl, and from there the page and Weights & Biases."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._run, self._folder, self.progress = run, run.folder, progress
        self._policies = run.job.task.policies
        self._phases: list[tuple[str, float, float]] = []
        self._times: dict[str, float] = {}
        self._step_times: list[float] = []
        self._steps = self.steps_done = 0
        self._has_warned = False
        self._told_of_cuts: set[str] = set()
        self._usage: dict[str, Usage] = defaultdict(Usage)
        self._prometheus = RunMetrics()
        self.start_clock()

    def begin(self, steps: int, row_counts: Mapping[str, int]) -> None:
        self._steps = steps
        say(f"Writing to {self._run.output.destination}")
        job = self._run.job
        self._folder.write_settings(job.settings, {**row_counts, "steps": steps}, job.asked, source_types(job))
        if self._run.settings.checkpoint.every:
            self._run.say_how_to_resume()

    def start_clock(self) -> None:
        """The first RL step's time counts from here."""
        self._last_step_ended, self._spans_taken_at = time.monotonic(), time.time()

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Shows one of `PHASES`, and adds its duration to the step's metrics as time/PHASE_s."""
        self.progress.phase(PHASES[phase], is_routine=True)
        started, since_epoch = time.monotonic(), time.time()
        yield
        self._times[f"time/{phase}_s"] = time.monotonic() - started
        self._phases.append((PHASES[phase], since_epoch, time.time()))

    def idle_metrics(self, busy: BusySpans) -> dict[str, float]:
        """Each pool's idle share since the last call of this method. The spans also go into any timeline."""
        began, self._spans_taken_at = self._spans_taken_at, time.time()
        if self._run.settings.timeline:
            self._folder.add_events(replica_events(busy))
        return idle_metrics(busy, began, self._spans_taken_at)

    def log_supervised(self, stage: Stage, step: int, metrics: Mapping[str, float]) -> None:
        if stage == RL:  # SFT or DPO stands in its place.
            metrics = {"time/step_s": (step_s := self._end_step(step)), **metrics}
            self._prometheus.show(metrics)
            losses = [it for name in self._policies if (it := metrics.get(f"{name}/loss")) is not None]
            self.progress.step(step, self._steps, fmean(losses) if losses else None, step_s, "loss")
        self._folder.add_metrics({STEP_KEYS[stage]: step, **metrics})

    def _end_step(self, step: int) -> float:
        """Returns its duration."""
        self._step_times.append(time.monotonic() - self._last_step_ended)
        self._last_step_ended, self.steps_done = self._last_step_ended + self._step_times[-1], step
        return self._step_times[-1]

    def log_outage(self, step: int, episodes: Sequence[Episode], cause: str) -> None:
        say(f"Step {step} makes no update, because {cause}.")
        for reply in (it for episode in episodes for it in episode.replies):
            reply.dropped = reply.dropped or ("unscored" if reply.reward is None else "judge outage")

    def log_step(self, step: int, measured: Mapping[str, float], episodes: Sequence[Episode]) -> Metrics:
        """Logs an RL step's samples and metrics. Returns `measured` with the times and the episodes' own metrics."""
        self._folder.add_samples(step, episodes)
        phases, times, self._phases, self._times = self._phases, self._times, [], {}
        if self._run.settings.timeline:
            self._folder.add_events(event("driver", "steps", *phase, step=step) for phase in phases)
        step_s = self._end_step(step)
        metrics: Metrics = {"step": step, "time/step_s": step_s, **episode_metrics(episodes)}
        metrics |= source_metrics(episodes, self._policies)
        if estimated_s := self._run.job.estimated_step_s:
            metrics["time/estimated_step_s"] = estimated_s
        for name in self._policies:
            metrics |= policy_metrics(name, episodes, step, taken=[*metrics, *measured])
        metrics = with_counters({**metrics, **times, **measured}, episodes)
        self._folder.add_metrics(metrics)
        self._prometheus.show(metrics)
        rewards = [reward for name in self._policies if (reward := metrics[f"{name}/reward"]) is not None]
        self.progress.step(step, self._steps, fmean(rewards) if rewards else None, step_s)
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)
        self._warn_of_cuts(metrics)
        return metrics

    def log_eval(self, step: int, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        if episodes:
            self._folder.add_samples(step, episodes, "eval")
        self._folder.add_metrics({"step": step, **metrics})
        self._prometheus.show(metrics)
        say(f"Evaluation at step {step}: {_headlines(metrics)}")
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)

    def log_base_eval(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        """The evaluation before the warm-up. It logs no rewards, which may need a reward model that comes later."""
        kept = {name.replace("eval/", "base/", 1): it for name, it in metrics.items() if "reward" not in name}
        self._folder.add_samples(0, episodes, "base")
        self._folder.add_metrics({"warmup_step": 0, **kept})
        say(f"Evaluation before the warm-up: {_headlines(kept)}")
        self._add_usage(episodes)

    def say_totals(self) -> None:
        if (estimated_s := self._run.job.estimated_step_s) and self._step_times:
            say(f"A step took {median(self._step_times):.3g} s in the median. The plan estimated {estimated_s:.3g} s.")
        for name, usage in self._usage.items():
            say(usage_summary(name, usage))

    def _add_usage(self, episodes: Sequence[Episode]) -> None:
        for name, usage in (it for episode in episodes for it in episode.usage.items()):
            notes = [it for it in usage.notes if it not in self._usage[name].notes]
            self._usage[name] += replace(usage, latencies_s=[], judged=[], notes=notes)
            for note in notes:
                say(note)

    def _warn_of_cuts(self, metrics: Mapping[str, float | None]) -> None:
        for name in (it for it in self._policies if it not in self._told_of_cuts):
            if (share := metrics.get(f"{name}/truncated") or 0) > 0.5:
                self._told_of_cuts.add(name)
                say(f"{share:.0%} of the replies of {name} were cut off. Raise models.{name}.sampling.max_tokens.")

    def _warn_of_unscored(self, episodes: Sequence[Episode]) -> None:
        faulty = [it for episode in episodes for it in episode.replies if _is_faulty(it)]
        if faulty and not self._has_warned:
            self._has_warned = True
            causes = (
                it for it in (faulty[0].judge_failure, faulty[0].failure, faulty[0].dropped) if it and it != "unscored"
            )
            cause = next(causes, "the task set no finite reward")
            say(f"Some replies have no verdict or no reward: {cause}. metrics.jsonl counts them from here on.")


def _is_faulty(reply: Reply) -> bool:
    """A task may leave a reply unscored for being cut off."""
    return bool(reply.judge_failure) or (reply.reward is None and reply.dropped != "truncated")


def _headlines(metrics: Mapping[str, float | None]) -> str:
    """Those of all rows, and each set's reward, loss and pass@K."""
    known = {name.partition("/")[2]: it for name, it in metrics.items() if it is not None}
    shown = {name: it for name, it in known.items() if re.fullmatch(r"[^/]+(/(reward|loss|pass@\d+))?", name)}
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items())

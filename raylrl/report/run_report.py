"""Takes what each stage of a run found, to the run folder and to the screen."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from raylrl.console import say
from raylrl.records import BusySpans, Episode, Reply, Usage
from raylrl.report.figures import episode_figures, policy_figures
from raylrl.report.folder import RunFolder
from raylrl.report.progress import Progress
from raylrl.report.prometheus import RunMetrics
from raylrl.report.timeline import event, idle_figures, replica_events
from raylrl.report.usage import usage_summary


class RunReport:
    def __init__(self, folder: RunFolder, progress: Progress, policies: Sequence[str], has_timeline: bool) -> None:
        self.folder, self.progress = folder, progress
        self._policies, self._has_timeline = policies, has_timeline
        self._phases: list[tuple[str, float, float]] = []
        self.steps = self.steps_done = 0
        self._has_warned = False
        self._told_of_cuts: set[str] = set()
        self._figures: dict[str, float] = {}
        self._usage: dict[str, Usage] = defaultdict(Usage)
        self._prometheus = RunMetrics()
        self.start_clock()

    def start_clock(self) -> None:
        self._last_step_ended, self._spans_taken_at = time.monotonic(), time.time()

    def warmup_step(self, number: int, figures: Mapping[str, float]) -> None:
        self.folder.add_metrics({"warmup_step": number, **figures})

    def reward_model_step(self, number: int, figures: Mapping[str, float]) -> None:
        self.folder.add_metrics({"reward_model_step": number, **figures})

    @contextmanager
    def timed(self, phase: str, figure: str) -> Iterator[None]:
        """Shows a phase of the step in hand, and adds its duration to that step's figures."""
        self.progress.phase(phase, is_routine=True)
        started, since_epoch = time.monotonic(), time.time()
        yield
        self._figures[figure] = time.monotonic() - started
        self._phases.append((phase, since_epoch, time.time()))

    def add_busy_spans(self, busy: BusySpans) -> None:
        began, self._spans_taken_at = self._spans_taken_at, time.time()
        self._figures |= idle_figures(busy, began, self._spans_taken_at)
        if self._has_timeline:
            self.folder.add_events(replica_events(busy))

    def add(self, figures: Iterable[Mapping[str, float]]) -> None:
        for each in figures:
            self._figures |= each

    def held_back(self, step: int, episodes: Sequence[Episode], cause: str) -> None:
        say(f"Step {step} makes no update, because {cause}.")
        for reply in (it for episode in episodes for it in episode.replies):
            reply.dropped = reply.dropped or ("unscored" if reply.reward is None else "judge outage")

    def step(self, step: int, episodes: Sequence[Episode]) -> dict[str, float | None]:
        self.folder.add_samples(step, episodes)
        phases, self._phases = self._phases, []
        if self._has_timeline:
            self.folder.add_events(event("driver", "steps", *phase, step=step) for phase in phases)
        step_s = time.monotonic() - self._last_step_ended
        self._last_step_ended += step_s
        figures: dict[str, float | None] = {"step": step, "time/step_s": step_s, **episode_figures(episodes)}
        for name in self._policies:
            figures |= policy_figures(name, episodes, step)
        figures, self._figures = {**figures, **self._figures}, {}
        self.folder.add_metrics(figures)
        self._prometheus.show(figures)
        rewards = [reward for name in self._policies if (reward := figures[f"{name}/reward"]) is not None]
        self.progress.step(step, self.steps, fmean(rewards) if rewards else None, step_s)
        self.steps_done = step
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)
        self._warn_of_cuts(figures)
        return figures

    def evaluation(self, step: int, figures: Mapping[str, float | None], episodes: Sequence[Episode]) -> None:
        self.folder.add_samples(step, episodes, "eval")
        self.folder.add_metrics({"step": step, **figures})
        self._prometheus.show(figures)
        say(f"Evaluation at step {step}: {_headlines(figures)}")
        self._add_usage(episodes)
        self._warn_of_unscored(episodes)

    def base_evaluation(self, figures: Mapping[str, float | None], episodes: Sequence[Episode]) -> None:
        """Without rewards, which may lack a part until the reward model is trained."""
        kept = {name.replace("eval/", "base/", 1): it for name, it in figures.items() if "reward" not in name}
        self.folder.add_samples(0, episodes, "base")
        self.folder.add_metrics({"warmup_step": 0, **kept})
        say(f"Evaluation before the warm-up: {_headlines(kept)}")
        self._add_usage(episodes)

    def say_usage(self) -> None:
        for name, usage in self._usage.items():
            say(usage_summary(name, usage))

    def _add_usage(self, episodes: Sequence[Episode]) -> None:
        for name, usage in (it for episode in episodes for it in episode.usage.items()):
            notes = [it for it in usage.notes if it not in self._usage[name].notes]
            self._usage[name] += replace(usage, latencies_s=[], judged=[], notes=notes)
            for note in notes:
                say(note)

    def _warn_of_cuts(self, figures: Mapping[str, float | None]) -> None:
        for name in (it for it in self._policies if it not in self._told_of_cuts):
            if (share := figures.get(f"{name}/truncated") or 0) > 0.5:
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


def _headlines(figures: Mapping[str, float | None]) -> str:
    shown = {name.split("/")[1]: it for name, it in figures.items() if it is not None and name.count("/") == 1}
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items())

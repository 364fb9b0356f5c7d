"""The task's `evaluate` on held-out rows, and the metrics of all of them and of each named set."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from raylrl.config.data import name_of_source
from raylrl.config.settings import EvalSettings, Settings
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.errors import UsageError, did_you_mean
from raylrl.records import Episode, Metrics, Reply
from raylrl.report.metrics import episode_metrics, named_apart, with_counters
from raylrl.report.progress import Progress
from raylrl.rollout.failures import count_failures_against
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.rollouts import Rollouts
from raylrl.tasks.job import Job

MAX_LOST_SHARE = 0.1


async def evaluate(
    job: Job, rollouts: Rollouts, items: Sequence[Item], progress: Progress
) -> tuple[Metrics, list[Episode]]:
    """Every evaluation of a run draws the same random numbers, so that their differences come from the weights."""
    episodes = await progress.each("Evaluating", (rollouts.evaluate(it, f"eval-{n}") for n, it in enumerate(items)))
    if outage := OutageWatch(job.settings).record_step(episodes):
        say(f"This evaluation has no reward, because {outage}.")
    else:
        count_failures_against(episodes)
    sets = defaultdict(list)
    for episode in (it for it in episodes if it.source):
        sets[episode.source].append(episode)
    # In an outage, a mean over only the replies that needed no verdict would mislead.
    headline = _headline(job, [] if outage else episodes)
    ours = episode_metrics(episodes) | headline
    metrics = headline | ({} if sets else named_apart(_summary(job, episodes), ours)) | ours
    for key, own in sets.items():
        of_set = _headline(job, [] if outage else own)
        of_set |= named_apart(_summary(job.of(key), own), of_set)
        metrics |= {f"{name_of_source(key)}/{name}": it for name, it in of_set.items()}
    return {f"eval/{name}": value for name, value in with_counters(metrics, episodes).items()}, episodes


def value_to_rank_by(settings: Settings, metrics: Metrics, episodes: Sequence[Episode]) -> float | None:
    """Higher is better. None if faults of ours or of the judge's took too many rows for it to be compared."""
    name = settings.checkpoint.best_by.removeprefix("-")
    lost = sum(bool(it.failure) or any(r.judge_failure and r.reward is None for r in it.replies) for it in episodes)
    if name not in metrics and metrics.get("eval/rows") and not lost:
        raise UsageError(f"checkpoint.best_by is {name}, which the evaluation lacks. {did_you_mean(name, metrics)}")
    if (value := metrics.get(name)) is None or math.isnan(value):
        return None
    if lost > MAX_LOST_SHARE * len(episodes):
        say(f"{lost} of {len(episodes)} rows were not scored in full, so this checkpoint cannot be the best.")
        return None
    return value if name == settings.checkpoint.best_by else -value


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that any of `k` replies passes, without bias: the share of all ways to choose `k` of the samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _headline(job: Job, episodes: Sequence[Episode]) -> Metrics:
    policies = job.task.policies
    rewards = _by_row(episodes, policies, lambda it: it.reward)
    metrics: Metrics = {**_mean_and_error("reward", rewards), "rows": len(rewards)}
    for name in policies if len(policies) > 1 else ():
        if own := _by_row(episodes, [name], lambda it: it.reward):
            metrics |= _mean_and_error(f"{name}/reward", own)
    if divergences := _by_row(episodes, policies, lambda it: it.metrics.get("teacher_kl")):
        metrics |= _mean_and_error("teacher_kl", divergences)
    return metrics | _passes(job.settings.eval, episodes, policies)


def _mean_and_error(name: str, values: list[float]) -> Metrics:
    error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: fmean(values) if values else None, f"{name}_stderr": error}


def _passes(settings: EvalSettings, episodes: Sequence[Episode], policies: Sequence[str]) -> dict[str, float]:
    """A row with fewer than K scored replies is left out of pass@K."""

    def score(reply: Reply) -> float | None:
        if reply.failure:
            return -math.inf
        return reply.reward if settings.pass_by == "reward" else reply.metrics.get(settings.pass_by)

    rows = [it for episode in episodes for it in _by_policy(episode, policies, score)]
    if episodes and settings.pass_by != "reward" and not rows:
        parts = {name for it in episodes for reply in it.replies for name in reply.metrics}
        say(f"No reply has {settings.pass_by} (eval.pass_by). {did_you_mean(settings.pass_by, parts)}")
    counts = [(len(row), sum(it >= settings.pass_threshold for it in row)) for row in rows]
    sizes = (2**it for it in range(settings.samples.bit_length() if settings.samples > 1 else 0))
    chances = {k: [pass_at(k, *it) for it in counts if it[0] >= k] for k in sizes}
    return {f"pass@{k}": fmean(it) for k, it in chances.items() if it}


def _summary(job: Job, episodes: Sequence[Episode]) -> Metrics:
    metrics: Metrics = {}
    for name, value in job.task.summarize(episodes).items():
        try:
            metrics[name] = math.nan if value is None else float(value)
        except (TypeError, ValueError):
            raise UsageError(f"The task's summarize gives {name}={value!r:.60}; expected a number.") from None
    metrics.pop("teacher_kl", None)  # It is among the replies' metrics, but is no metric of the task's.
    return metrics


def _by_row(episodes: Sequence[Episode], policies: Sequence[str], of: Callable[[Reply], float | None]) -> list[float]:
    """Each row's mean, in which every policy counts alike."""
    return [fmean(map(fmean, values)) for it in episodes if (values := _by_policy(it, policies, of))]


def _by_policy(episode: Episode, policies: Sequence[str], of: Callable[[Reply], float | None]) -> list[list[float]]:
    each = ([of(it) for it in episode.replies if it.model == name] for name in policies)
    return [known for values in each if (known := [it for it in values if it is not None])]

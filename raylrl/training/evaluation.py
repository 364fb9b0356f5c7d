"""The task's `evaluate` on held-out rows."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from raylrl.console import say
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.records import Episode
from raylrl.report.metrics import episode_metrics
from raylrl.report.progress import Progress
from raylrl.rollout.failures import count_failures_against
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.rollouts import Rollouts
from raylrl.tasks.job import Job

MAX_LOST_SHARE = 0.1


async def evaluate(
    job: Job, rollouts: Rollouts, items: Sequence[Item], progress: Progress
) -> tuple[dict[str, float | None], list[Episode]]:
    """Every evaluation of a run draws the same random numbers, so that their differences come from the weights."""
    episodes = await progress.each("Evaluating", (rollouts.evaluate(it, f"eval-{n}") for n, it in enumerate(items)))
    outage = OutageWatch(job.settings).record_step(episodes)
    if not outage:
        count_failures_against(episodes)
    rewards = _row_rewards(episodes, job.task.policies)
    if outage:
        say(f"This evaluation has no reward, because {outage}.")
        rewards = []  # A mean over only the replies that needed no verdict would mislead.
    metrics = _summary(job, episodes) | episode_metrics(episodes)
    if len(job.task.policies) > 1 and rewards:
        for name in job.task.policies:
            if own := _row_rewards(episodes, [name]):
                metrics[f"{name}/reward"] = fmean(own)
    headline = {
        "reward": fmean(rewards) if rewards else None,
        "reward_stderr": stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else None,
        "rows": len(rewards),
    }
    return {f"eval/{name}": value for name, value in (headline | metrics | headline).items()}, episodes


def reward_to_rank_by(metrics: dict[str, float | None], episodes: Sequence[Episode]) -> float | None:
    """None if faults of ours or of the judge's took too many rows for it to compare with another evaluation's."""
    lost = sum(bool(it.failure) or any(r.judge_failure and r.reward is None for r in it.replies) for it in episodes)
    if lost <= MAX_LOST_SHARE * len(episodes) or metrics["eval/reward"] is None:
        return metrics["eval/reward"]
    say(f"{lost} of {len(episodes)} rows were not scored in full, so this checkpoint cannot be the best.")
    return None


def _summary(job: Job, episodes: Sequence[Episode]) -> dict[str, float]:
    metrics = {}
    for name, value in job.task.summarize(episodes).items():
        try:
            metrics[name] = math.nan if value is None else float(value)
        except (TypeError, ValueError):
            raise UsageError(f"The task's summarize gives {name}={value!r:.60}; expected a number.") from None
    return metrics


def _row_rewards(episodes: Sequence[Episode], policies: Sequence[str]) -> list[float]:
    return [reward for it in episodes if (reward := _row_reward(it, policies)) is not None]


def _row_reward(episode: Episode, policies: Sequence[str]) -> float | None:
    by_policy = (
        [it.reward for it in episode.replies if it.model == name and it.reward is not None] for name in policies
    )
    means = [fmean(rewards) for rewards in by_policy if rewards]
    return fmean(means) if means else None

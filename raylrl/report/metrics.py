"""The metrics that a step's or an evaluation's episodes give: of each policy, and of each judge."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from statistics import StatisticsError, correlation, fmean

from raylrl.config.data import name_of_source
from raylrl.records import Episode, Metrics, Reply, Usage
from raylrl.tasks.api import mean_metrics

TOTALS = ("calls", "reused", "prompt_tokens", "completion_tokens")


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    replies = [reply for episode in episodes for reply in episode.replies]
    return {
        "replies/total": len(replies),
        "replies/unscored": sum(it.reward is None for it in replies),
        **usage_metrics(episodes),
        **cache_metrics(episodes),
    }


def with_counters(metrics: Metrics, episodes: Sequence[Episode]) -> Metrics:
    """Adds what `ctx.count` counted. It comes last, as a task may have chosen any name, even `step`."""
    return metrics | named_apart(sum((episode.counts for episode in episodes), Counter[str]()), metrics)


def named_apart(of_task: Mapping[str, float | None], taken: Container[str], prefix: str = "") -> Metrics:
    """A task's own metrics, under `prefix`. One whose name raylrl uses too, such as `loss`, becomes `task/loss`."""
    return {prefix + (f"task/{name}" if prefix + name in taken else name): it for name, it in of_task.items()}


def policy_metrics(name: str, episodes: Sequence[Episode], step: int, taken: Iterable[str] = ()) -> Metrics:
    """`taken` are the names of the step's other metrics, such as the learner's."""
    replies = [reply for episode in episodes for reply in episode.replies if reply.model == name]
    groups = defaultdict(list)
    for episode in episodes:
        for reply in episode.replies:
            if reply.model == name and reply.reward is not None:
                groups[episode.id, reply.group].append(reply.reward)
    metrics: Metrics = {"reward": None, "loss": None, "logprob_gap": None}
    if groups:
        metrics["reward"] = fmean(reward for rewards in groups.values() for reward in rewards)
        if compared := [rewards for rewards in groups.values() if len(rewards) > 1]:
            # The share of groups whose rewards are all equal, and which so teach nothing.
            metrics["flat_groups"] = fmean(min(rewards) == max(rewards) for rewards in compared)
        own = ([it for it in episode.replies if it.model == name] for episode in episodes)
        metrics["length_reward_correlation"] = length_reward_correlation(own)
    if turns := [turn for reply in replies for turn in reply.turns]:
        metrics["reply_tokens"] = fmean(reply.sampled_tokens for reply in replies)
        if logprobs := [it for turn in turns for it in turn.logprobs]:
            metrics["entropy_sampled"] = -fmean(logprobs)
        metrics["truncated"] = fmean(reply.truncated for reply in replies)
        metrics["staleness_max"] = step - 1 - min(min(turn.versions) for turn in turns)
    ours = {f"{name}/{key}": value for key, value in metrics.items()}
    return named_apart(mean_metrics(it.metrics for it in replies), {*ours, *taken}, f"{name}/") | ours


def source_metrics(episodes: Sequence[Episode], policies: Sequence[str]) -> Metrics:
    """For each source of a mixture."""
    metrics: Metrics = {}
    for key in dict.fromkeys(it.source for it in episodes if it.source):
        own = [it for it in episodes if it.source == key]
        replies = [reply for episode in own for reply in episode.replies if reply.model in policies]
        lengths = ({"reply_tokens": it.sampled_tokens} for it in replies)
        rewards = ({"reward": it.reward} for it in replies if it.reward is not None)
        found = named_apart(mean_metrics(it.metrics for it in replies), ("reply_tokens", "reward", "rows"))
        found |= mean_metrics(lengths) | mean_metrics(rewards) | {"rows": len(own)}
        metrics |= {f"source/{name_of_source(key)}/{name}": it for name, it in found.items()}
    return metrics


def cache_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """For each pool of engines that the episodes sampled from."""
    metrics: dict[str, float] = {}
    for pool in dict.fromkeys(pool for episode in episodes for pool in episode.prefill_tokens):
        cached = sum(it.cached_tokens[pool] for it in episodes)
        computed = sum(it.prefill_tokens[pool] for it in episodes)
        metrics |= {f"{pool}/cache_hit_rate": cached / max(cached + computed, 1), f"{pool}/prefill_tokens": computed}
    return metrics


def usage_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    names = dict.fromkeys(name for episode in episodes for name in episode.usage)
    each = {name: _usage_of_model([it.usage[name] for it in episodes if name in it.usage]) for name in names}
    return {f"{name}/{key}": it for name, metrics in each.items() for key, it in metrics.items() if it is not None}


def _usage_of_model(usages: list[Usage]) -> dict[str, float | None]:
    total = Usage()
    for usage in usages:
        total += usage
    votes, latencies = total.votes, total.latencies_s
    failures = [(len(it.text), bool(it.judge_failure)) for it in total.judged]
    return {
        **{name: getattr(total, name) for name in TOTALS},
        "failures": total.failures.total(),
        **{f"failures/{cause}": count for cause, count in total.failures.items()},
        "latency_s": fmean(latencies) if latencies else None,
        "latency_max_s": max(latencies, default=None),
        "order_agreement": _share(votes["orders agreed"], votes["orders differed"]),
        "first_position_rate": _share(votes["A"], votes["B"]),
        "abstention_rate": _share(votes["abstained"], votes["A"] + votes["B"]),
        "length_reward_correlation": length_reward_correlation(it.judged for it in usages),
        "length_failure_correlation": _correlation(failures),
    }


def length_reward_correlation(episodes: Iterable[Iterable[Reply]]) -> float | None:
    return _correlation([pair for replies in episodes for pair in _within_groups(replies)])


def _within_groups(replies: Iterable[Reply]) -> list[tuple[float, float]]:
    """Each reply's length and reward, less its group's means: only these differences are learned from."""
    groups = defaultdict(list)
    for reply in (it for it in replies if it.reward is not None):
        groups[reply.model, reply.group].append((len(reply.text), reply.reward or 0.0))
    centres = {key: [fmean(column) for column in zip(*pairs, strict=True)] for key, pairs in groups.items()}
    return [(x - centres[key][0], y - centres[key][1]) for key, pairs in groups.items() for x, y in pairs]


def _correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    try:
        return correlation([x for x, _ in pairs], [round(y, 9) for _, y in pairs])
    except StatisticsError:  # Too few, or one of the two does not vary.
        return None


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None


def usage_summary(name: str, usage: Usage) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in usage.failures.most_common())
    return (
        f"{name}: {usage.calls} calls, {usage.prompt_tokens} + {usage.completion_tokens} tokens, "
        f"{usage.reused} verdicts reused, {usage.failures.total()} failures{f' ({causes})' if causes else ''}."
    )

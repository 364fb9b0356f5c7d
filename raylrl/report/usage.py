"""How each judge, and any other frozen model, served a step or a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import StatisticsError, correlation, fmean

from raylrl.records import Episode, Reply, Usage

TOTALS = ("calls", "reused", "prompt_tokens", "completion_tokens")


def usage_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    names = dict.fromkeys(name for episode in episodes for name in episode.usage)
    each = {name: _figures([it.usage[name] for it in episodes if name in it.usage]) for name in names}
    return {f"{name}/{key}": it for name, figures in each.items() for key, it in figures.items() if it is not None}


def _figures(usages: list[Usage]) -> dict[str, float | None]:
    total = sum(usages, Usage())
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

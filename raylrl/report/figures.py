"""What a step's episodes come to, as flat figures."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from raylrl.records import Episode
from raylrl.report.usage import length_reward_correlation, usage_figures
from raylrl.tasks.api import mean_metrics


def episode_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    replies = [reply for episode in episodes for reply in episode.replies]
    return {
        "replies/total": len(replies),
        "replies/unscored": sum(it.reward is None for it in replies),
        **usage_figures(episodes),
        **sum((episode.counts for episode in episodes), Counter[str]()),
    }


def policy_figures(name: str, episodes: Sequence[Episode], step: int) -> dict[str, float | None]:
    replies = [reply for episode in episodes for reply in episode.replies if reply.model == name]
    groups = defaultdict(list)
    for episode in episodes:
        for reply in episode.replies:
            if reply.model == name and reply.reward is not None:
                groups[episode.id, reply.group].append(reply.reward)
    figures: dict[str, float | None] = {"reward": None, "loss": None, "logprob_gap": None}
    figures = mean_metrics(reply.metrics for reply in replies) | figures
    if groups:
        figures["reward"] = fmean(reward for rewards in groups.values() for reward in rewards)
        if compared := [rewards for rewards in groups.values() if len(rewards) > 1]:
            figures["flat_groups"] = fmean(min(rewards) == max(rewards) for rewards in compared)
        own = ([it for it in episode.replies if it.model == name] for episode in episodes)
        figures["length_reward_correlation"] = length_reward_correlation(own)
    if turns := [turn for reply in replies for turn in reply.turns]:
        figures["reply_tokens"] = fmean(reply.sampled_tokens for reply in replies)
        if logprobs := [it for turn in turns for it in turn.logprobs]:
            figures["entropy_sampled"] = -fmean(logprobs)
        figures["truncated"] = fmean(reply.truncated for reply in replies)
        figures["staleness_max"] = step - 1 - min(min(turn.versions) for turn in turns)
    return {f"{name}/{key}": value for key, value in figures.items()}

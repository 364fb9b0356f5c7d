"""Penalises replies that caused their own scoring failure. If dropped, they would never be trained against."""

from collections import defaultdict
from collections.abc import Sequence

from raylrl.records import Episode, Reply, training_reward

MARGIN = 1.0  # How far a failure ranks below peers that all score alike, as a tie would teach nothing.


def score_cut_short_groups(episodes: Sequence[Episode]) -> None:
    """A timeout that the task does not catch leaves its whole group unscored, and so nothing to rank the culprit below.

    The others get the step's worst reward. Only their lead over the culprit counts, as groups have their own baselines.
    """
    scored = [reply for episode in episodes for reply in filter(_is_scored, episode.replies)]
    for episode in (it for it in episodes if it.failure):
        groups = {(it.model, it.group) for it in episode.replies if it.failure == "timeout"}
        for reply in (it for it in episode.replies if it.dropped == episode.failure and (it.model, it.group) in groups):
            if rewards := [it.reward or 0.0 for it in scored if it.model == reply.model]:
                reply.reward, reply.credit, reply.dropped = min(rewards), None, None


def rank_failures(episodes: Sequence[Episode]) -> None:
    """Gives each failed reply the worst reward of its group or, if none there is scored, of all `episodes`.

    Its `credit`, which is what trains, is `MARGIN` lower still if those peers all tie.
    """
    groups, models = defaultdict(list), defaultdict(list)
    for episode in episodes:
        for reply in filter(_is_scored, episode.replies):
            groups[episode.id, reply.model, reply.group].append(reply)
            models[reply.model].append(reply)
    for episode in episodes:
        for reply in (it for it in episode.replies if it.failure):
            if peers := groups[episode.id, reply.model, reply.group] or models[reply.model]:
                returns = list(map(training_reward, peers))
                worst = min(returns) - MARGIN * (min(returns) == max(returns))
                reply.credit = worst if reply.reward is None else min(worst, training_reward(reply))
                _lower(reply, min(it.reward or 0.0 for it in peers))


def count_failures_against(episodes: Sequence[Episode]) -> None:
    """In an evaluation, a failed reply gets the worst reward and at most 0, or failing could raise the mean."""
    replies = [reply for episode in episodes for reply in episode.replies]
    floors: dict[str, float] = defaultdict(float)
    for reply in filter(_is_scored, replies):
        floors[reply.model] = min(floors[reply.model], reply.reward or 0.0)
    for reply in (it for it in replies if it.failure):
        _lower(reply, floors[reply.model])


def _is_scored(reply: Reply) -> bool:
    return reply.reward is not None and not reply.failure


def _lower(reply: Reply, reward: float) -> None:
    reply.reward = reward if reply.reward is None else min(reply.reward, reward)

"""Penalises replies that caused their own scoring failure. If dropped, they would never be trained against."""

import math
from collections import defaultdict
from collections.abc import Sequence

from raylrl.records import Episode, Reply, training_reward

MARGIN = 1.0  # How far a failure ranks below peers that all score alike, as a tie would teach nothing.


def score_cut_short_groups(episodes: Sequence[Episode]) -> None:
    """A timeout that the task does not catch leaves its whole group unscored, and so nothing to rank the culprit below.

    The others get the step's worst reward. Only their lead over the culprit counts, as groups have their own baselines.
    """
    worst: dict[str, float] = {}
    for reply in (reply for episode in episodes for reply in filter(_is_scored, episode.replies)):
        worst[reply.model] = min(worst.get(reply.model, math.inf), reply.reward or 0.0)
    for episode in (it for it in episodes if it.failure):
        groups = {(it.model, it.group) for it in episode.replies if it.failure == "timeout"}
        for reply in (it for it in episode.replies if it.dropped == episode.failure and (it.model, it.group) in groups):
            if reply.model in worst:
                reply.reward, reply.credit, reply.dropped = worst[reply.model], None, None


def rank_failures(episodes: Sequence[Episode]) -> None:
    """Gives each failed reply the worst reward of its group or, if none there is scored, of all `episodes`.

    Its `credit`, which is what trains, is `MARGIN` lower still if those peers all tie.
    """
    groups, models = defaultdict(list), defaultdict(list)
    for episode in episodes:
        for reply in filter(_is_scored, episode.replies):
            groups[episode.id, reply.model, reply.group].append(reply)
            models[reply.model].append(reply)
    of_step = {model: _last_place(peers) for model, peers in models.items()}  # Once, as thousands may fail in a step.
    for episode in episodes:
        for reply in (it for it in episode.replies if it.failure and it.model in of_step):
            peers = groups[episode.id, reply.model, reply.group]
            reward, credit = _last_place(peers) if peers else of_step[reply.model]
            reply.credit = credit if reply.reward is None else min(credit, training_reward(reply))
            _lower(reply, reward)


def _last_place(peers: Sequence[Reply]) -> tuple[float, float]:
    """The reward and the credit of a reply that ranks last among `peers`."""
    returns = list(map(training_reward, peers))
    return min(it.reward or 0.0 for it in peers), min(returns) - MARGIN * (min(returns) == max(returns))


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

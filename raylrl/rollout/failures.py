"""Penalises replies that caused their own scoring failure. If dropped, they would never be trained against."""

from collections import defaultdict
from collections.abc import Sequence

from raylrl.records import Episode, Reply, training_reward

MARGIN = 1.0  # How far a failure ranks below peers that all score alike, as a tie would teach nothing.


def score_cut_short_groups(episodes: Sequence[Episode]) -> None:
    """A timeout that the task does not catch leaves its whole group unscored, and so nothing to rank the culprit below.

    The others get their source's worst reward. Only their lead over the culprit counts, as groups have their own
    baselines.
    """
    scored = _scored_by_source(episodes)
    worst = {key: _last_place(peers)[0] for key, peers in scored.items()}
    scored_models = {model for _, model in scored}
    for episode in episodes:
        if not episode.failure:
            continue
        timed_out = {(reply.model, reply.group) for reply in episode.replies if reply.failure == "timeout"}
        for reply in episode.replies:
            is_cut_short = reply.dropped == episode.failure and (reply.model, reply.group) in timed_out
            if is_cut_short and reply.model in scored_models:
                reply.reward, reply.credit, reply.dropped = worst.get((episode.source, reply.model), 0.0), None, None


def rank_failures(episodes: Sequence[Episode]) -> None:
    """Gives each failed reply the worst reward of its group or, if none there is scored, of its source in `episodes`.

    Its `credit`, which is what trains, is `MARGIN` lower still if those peers all tie. Another source's rewards are
    on another scale. So where only other sources are scored, it gets 0, and a credit that is above none of theirs.
    """
    of_source = {key: _last_place(peers) for key, peers in _scored_by_source(episodes).items()}
    of_step: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, -MARGIN))
    for (_, model), (_, credit) in of_source.items():
        of_step[model] = 0.0, min(credit, of_step[model][1])
    for episode in episodes:
        groups = defaultdict(list)
        for reply in filter(_is_scored, episode.replies):
            groups[reply.model, reply.group].append(reply)
        for reply in episode.replies:
            if not reply.failure or reply.model not in of_step:
                continue
            if peers := groups[reply.model, reply.group]:
                reward, credit = _last_place(peers)
            else:
                reward, credit = of_source.get((episode.source, reply.model), of_step[reply.model])
            reply.credit = credit if reply.reward is None else min(credit, training_reward(reply))
            _lower(reply, reward)


def _scored_by_source(episodes: Sequence[Episode]) -> dict[tuple[str, str], list[Reply]]:
    """By source and model."""
    scored = defaultdict(list)
    for episode in episodes:
        for reply in filter(_is_scored, episode.replies):
            scored[episode.source, reply.model].append(reply)
    return scored


def _last_place(peers: Sequence[Reply]) -> tuple[float, float]:
    """The reward and the credit of a reply that ranks last among `peers`."""
    returns = list(map(training_reward, peers))
    return min(peer.reward or 0.0 for peer in peers), min(returns) - MARGIN * (min(returns) == max(returns))


def count_failures_against(episodes: Sequence[Episode]) -> None:
    """In an evaluation, a failed reply gets its set's worst reward and at most 0, or failing could raise the mean."""
    worst = {key: _last_place(peers)[0] for key, peers in _scored_by_source(episodes).items()}
    for episode in episodes:
        for reply in episode.replies:
            if reply.failure:
                _lower(reply, min(worst.get((episode.source, reply.model), 0.0), 0.0))


def _is_scored(reply: Reply) -> bool:
    return reply.reward is not None and not reply.failure


def _lower(reply: Reply, reward: float) -> None:
    reply.reward = reward if reply.reward is None else min(reply.reward, reward)

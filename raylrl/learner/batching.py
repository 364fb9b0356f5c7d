"""Turns a step's episodes into one model's training examples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch

from raylrl.algos.advantages import group_advantages, overlong_penalty
from raylrl.config.settings import OverlongSettings, Settings
from raylrl.learner.custom import CustomAdvantage
from raylrl.records import Episode, Example, Reply, return_of


def scored_groups(model: str, episodes: Sequence[Episode]) -> list[list[Reply]]:
    """The model's replies, by the baseline that they share. The unscored ones are marked as `dropped`."""
    groups = defaultdict(list)
    for index, episode in enumerate(episodes):
        for reply in (it for it in episode.replies if it.model == model):
            if reply.reward is None:
                reply.dropped = reply.dropped or "unscored"
            else:
                groups[index, reply.group].append(reply)
    return list(groups.values())


def penalize_overlong(replies: Sequence[Reply], settings: OverlongSettings) -> None:
    """The penalty goes into each reply's `credit`, so that its reward stays the task's."""
    for reply in replies if settings.share else []:
        budgets = ((len(it.token_ids), it.sampling.max_tokens) for it in reply.turns if it.sampling)
        depth = max(overlong_penalty(*it, share=settings.share) for it in budgets)
        reply.metrics["overlong_penalty"] = settings.penalty * depth
        reply.credit = return_of(reply) - settings.penalty * depth


def examples_of(
    groups: list[list[Reply]],
    settings: Settings,
    penalties: Mapping[Reply, float] | None = None,
    custom: CustomAdvantage | None = None,
) -> dict[Reply, Example]:
    """By their last turns. Also sets each reply's `advantage`, unless the learner will, or why it is `dropped`."""
    for group in groups:
        if not settings.has_token_advantages and not all(it.dropped for it in group):
            returns = torch.tensor(
                [return_of(it) - (penalties or {}).get(it, 0.0) for it in group], dtype=torch.float64
            )
            if custom:
                advantages = custom(returns, torch.tensor([it.sampled_tokens for it in group]))
            else:
                advantages = group_advantages(returns, **settings.advantage.model_dump(exclude={"custom"}))
            for reply, advantage in zip(group, advantages.tolist(), strict=True):
                reply.advantage = advantage
        for reply in group:
            if reply.truncated and settings.loss.mask_truncated:
                reply.dropped = "truncated"
    kept = (reply for group in groups for reply in group if not reply.dropped)
    return {chain[-1]: example_of(reply, chain) for reply in kept for chain in chains_of(reply)}


def chains_of(reply: Reply) -> list[list[Reply]]:
    """Its turns, each in one sequence: a turn joins the latest whose exact tokens it follows."""
    chains: list[list[Reply]] = []
    for turn in reply.turns:
        chain = next((it for it in reversed(chains) if _follows(turn, it[-1])), None)
        if chain is None:
            chains.append(chain := [])
        chain.append(turn)
    return chains


def example_of(reply: Reply, chain: Sequence[Reply] = ()) -> Example:
    """Of one of the reply's chains, or else of its own turn."""
    turns = chain or [reply]
    sampling = turns[0].sampling
    assert sampling is not None
    logprobs = [it for turn in turns for it in turn.logprobs]
    return Example(
        ids=np.array(turns[-1].prompt_ids + turns[-1].token_ids, np.int32),
        prompt_length=len(turns[0].prompt_ids),
        advantage=reply.advantage or 0.0,
        sampler_logprobs=np.array(logprobs, np.float32) if logprobs and sampling.matches_learner else None,
        temperature=sampling.temperature or 1.0,
        min_tokens=sampling.min_tokens,
        reward=return_of(reply),
        max_tokens=sampling.max_tokens,
        observations=tuple((len(a.prompt_ids) + len(a.token_ids), len(b.prompt_ids)) for a, b in pairwise(turns)),
    )


def _follows(turn: Reply, before: Reply) -> bool:
    ids = before.prompt_ids + before.token_ids
    return turn.prompt_ids[: len(ids)] == ids and _distribution(turn) == _distribution(before)


def _distribution(turn: Reply) -> object:
    assert turn.sampling is not None
    return turn.sampling.temperature, turn.sampling.min_tokens, turn.sampling.matches_learner, bool(turn.logprobs)

"""Turns a step's episodes into one model's training examples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from raylrl.algos.advantages import group_advantages, overlong_penalty
from raylrl.config.settings import OverlongSettings, Settings
from raylrl.records import Episode, Example, Reply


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
        assert reply.sampling is not None
        depth = overlong_penalty(len(reply.token_ids), reply.sampling.max_tokens, share=settings.share)
        reply.metrics["overlong_penalty"] = settings.penalty * depth
        reply.credit = _return(reply) - settings.penalty * depth


def examples_of(
    groups: list[list[Reply]], settings: Settings, penalties: Mapping[Reply, float] | None = None
) -> dict[Reply, Example]:
    """Also sets each reply's `advantage`, unless the learner will, or says why it is `dropped`."""
    for group in groups:
        if not settings.has_token_advantages and not all(it.dropped for it in group):
            returns = torch.tensor([_return(it) - (penalties or {}).get(it, 0.0) for it in group], dtype=torch.float64)
            advantages = group_advantages(returns, **settings.advantage.model_dump())
            for reply, advantage in zip(group, advantages.tolist(), strict=True):
                reply.advantage = advantage
        for reply in group:
            if reply.truncated and settings.loss.mask_truncated:
                reply.dropped = "truncated"
    return {reply: example_of(reply) for group in groups for reply in group if not reply.dropped}


def example_of(reply: Reply) -> Example:
    assert reply.sampling is not None
    is_comparable = reply.logprobs and reply.sampling.matches_learner
    return Example(
        ids=np.array(reply.prompt_ids + reply.token_ids, np.int32),
        prompt_length=len(reply.prompt_ids),
        advantage=reply.advantage or 0.0,
        sampler_logprobs=np.array(reply.logprobs, np.float32) if is_comparable else None,
        temperature=reply.sampling.temperature or 1.0,
        min_tokens=reply.sampling.min_tokens,
        reward=_return(reply),
        max_tokens=reply.sampling.max_tokens,
    )


def _return(reply: Reply) -> float:
    assert reply.reward is not None
    return reply.reward if reply.credit is None else reply.credit

"""Turns a step's episodes into one model's training examples."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from raylrl.algos.advantages import group_advantages
from raylrl.config.settings import Settings
from raylrl.records import Episode, Example, Reply


def examples_of(model: str, episodes: Sequence[Episode], settings: Settings) -> list[Example]:
    """Also sets each of the model's replies' `advantage`, or says why it is `dropped`."""
    examples = []
    for episode in episodes:
        groups = defaultdict(list)
        for reply in (it for it in episode.replies if it.model == model):
            if reply.reward is None:
                reply.dropped = reply.dropped or "unscored"
            else:
                groups[reply.group].append(reply)
        for group in groups.values():
            _set_advantages(group, settings)
            for reply in group:
                if reply.truncated and settings.loss.mask_truncated:
                    reply.dropped = "truncated"
            examples += [_example(reply) for reply in group if not reply.dropped]
    return examples


def _set_advantages(group: list[Reply], settings: Settings) -> None:
    rewards = torch.tensor([it.reward if it.credit is None else it.credit for it in group], dtype=torch.float64)
    advantages = group_advantages(rewards, std=settings.advantage.std, eps=settings.advantage.eps)
    for reply, advantage in zip(group, advantages.tolist(), strict=True):
        reply.advantage = advantage


def _example(reply: Reply) -> Example:
    assert reply.sampling is not None and reply.advantage is not None
    return Example(
        ids=np.array(reply.prompt_ids + reply.token_ids, np.int32),
        prompt_length=len(reply.prompt_ids),
        advantage=reply.advantage,
        sampler_logprobs=np.array(reply.logprobs, np.float32) if reply.sampling.matches_learner else None,
        temperature=reply.sampling.temperature or 1.0,
        min_tokens=reply.sampling.min_tokens,
    )

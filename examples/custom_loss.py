"""GRPO, written out as a loss and an advantage of your own. Each asks by name for what it needs.

raylrl run task=gsm8k loss.custom=examples/custom_loss.py:loss advantage.custom=examples/custom_loss.py:advantage
"""

import torch
from torch import Tensor


def loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, clip_high: float) -> Tensor:
    """Every tensor is [tokens]. raylrl sums the result over the whole batch, as `loss.aggregate` says."""
    ratios = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip_high) * advantages)


def advantage(rewards: Tensor, eps: float) -> Tensor:
    """For one group. rewards: [replies]."""
    return (rewards - rewards.mean()) / (rewards.std() + eps)

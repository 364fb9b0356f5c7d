"""GRPO, written as a custom loss and a custom advantage. raylrl fills each function's parameters by their names.

raylrl run task=gsm8k loss.custom=examples/custom_loss.py:loss advantage.custom=examples/custom_loss.py:advantage
"""

import torch
from torch import Tensor


def loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, clip_high: float) -> Tensor:
    """Returns each token's loss. Every tensor is [tokens]. raylrl aggregates the result as `loss.aggregate` says."""
    ratios = (logprobs - old_logprobs).exp()
    clipped_ratios = ratios.clamp(1 - clip, 1 + clip_high)
    return -torch.minimum(ratios * advantages, clipped_ratios * advantages)


def advantage(rewards: Tensor, eps: float) -> Tensor:
    """Returns the advantage of each reply in one group. rewards: [replies]."""
    if len(rewards) == 1:  # A reply that is alone has nothing to be compared with.
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + eps)

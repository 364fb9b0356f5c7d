"""How much better a reply was than the others in its group."""

from typing import Literal

import torch
from torch import Tensor

MIN_SPREAD = 1e-9


def group_advantages(
    rewards: Tensor,
    *,
    std: Literal["sample", "population", "batch", "none"],
    eps: float,
    min_std: float = 0.0,
    baseline: Literal["mean", "leave_one_out"] = "mean",
) -> Tensor:
    """Each reply's reward relative to its group. rewards: [replies]; returns the same shape."""
    if rewards.max() - rewards.min() < MIN_SPREAD:  # Equal rewards leave rounding residue that division would blow up.
        return torch.zeros_like(rewards)
    centered = rewards - rewards.mean()
    if baseline == "leave_one_out":  # r - (sum - r) / (n - 1) is that much larger.
        centered = centered * len(rewards) / (len(rewards) - 1)
    if std in ("none", "batch"):  # For "batch", the caller divides once it has all groups.
        return centered
    return centered / (rewards.std(correction=1 if std == "sample" else 0).clamp(min=min_std) + eps)


def overlong_penalty(tokens: int, budget: int, *, share: float) -> float:
    """DAPO's: it rises from 0 to 1 over the last `share` of the reply's budget."""
    return min(max(1 - (budget - tokens) / (share * budget), 0.0), 1.0)

"""What PPO adds to the clipped policy loss: a value for each token, and the advantages that follow from it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

WHITENING_EPS = 1e-8
REPLIES_AT_ONCE = 64  # GAE pads replies to the longest, which for a whole batch could take gigabytes.


def token_rewards(score: float, kl: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on each token of a reply, and its score on the last. kl: [tokens]; returns the same shape."""
    rewards = -kl_coef * kl
    rewards[-1] += score
    return rewards


def generalized_advantages(
    rewards: Sequence[Tensor], values: Sequence[Tensor], *, gamma: float, lam: float
) -> list[Tensor]:
    """GAE. Each argument holds a [tokens] tensor for each reply, and nothing has a value after a reply's end."""
    if len(rewards) > REPLIES_AT_ONCE:
        parts = (slice(start, start + REPLIES_AT_ONCE) for start in range(0, len(rewards), REPLIES_AT_ONCE))
        return [
            it for part in parts for it in generalized_advantages(rewards[part], values[part], gamma=gamma, lam=lam)
        ]
    reward, value = pad_sequence(list(rewards)), pad_sequence(list(values))  # [longest, replies]
    advantages = reward - value
    advantages[:-1] += gamma * value[1:]
    span = 1
    while span < len(advantages):  # Each round doubles the span of later tokens that a token has summed.
        advantages[:-span] += (gamma * lam) ** span * advantages[span:]
        span *= 2
    return [advantages[: len(it), index] for index, it in enumerate(rewards)]


def whitened(advantages: Tensor) -> Tensor:
    """With a mean of 0 and a sample variance of 1. advantages: [tokens], of the whole batch; returns the same shape."""
    exact = advantages.double()
    variance = exact.var().item() if len(exact) > 1 else 0.0
    return ((exact - exact.mean()) / (variance + WHITENING_EPS) ** 0.5).float()


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float) -> Tensor:
    """Every tensor is [tokens]."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def runaway_tokens(ratios: Tensor, lengths: list[int], max_ratio: float) -> Tensor:
    """True throughout each reply whose mean ratio exceeds `max_ratio`. ratios: [tokens]; returns the same shape."""
    return torch.cat([(it.mean() > max_ratio).expand(len(it)) for it in ratios.split(lengths)])

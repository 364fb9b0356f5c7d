"""Losses per token, and the weights that sum them into a batch's loss.

Every tensor is [tokens] unless it says otherwise. Weights come from the whole batch, so the sum does not depend on
how the batch is cut into micro-batches or spread over workers.
"""

from typing import Literal

import torch
from torch import Tensor

Aggregate = Literal["token_mean", "sequence_mean", "sequence_sum", "budget_mean", "prompt_mean"]
RatioLevel = Literal["token", "sequence_mean", "sequence"]
MAX_LOG_RATIO = 20.0  # Keeps exp() finite.


def token_weights(
    lengths: Tensor, aggregate: Aggregate, budgets: Tensor | None = None, groups: Tensor | None = None
) -> Tensor:
    """The weight of each token of each sequence. Every tensor is [sequences]. `groups` numbers their prompts."""
    lengths = lengths.float()
    if aggregate == "token_mean":
        return torch.ones_like(lengths) / lengths.sum()
    if aggregate == "sequence_mean":
        return 1 / (lengths * len(lengths))
    if aggregate == "prompt_mean":
        assert groups is not None
        return 1 / (torch.bincount(groups, lengths)[groups] * len(groups.unique()))
    if aggregate == "budget_mean":
        assert budgets is not None
        return torch.ones_like(lengths) / budgets.sum()
    return torch.ones_like(lengths) / len(lengths)


def policy_ratios(logprobs: Tensor, old_logprobs: Tensor, lengths: list[int], level: RatioLevel) -> Tensor:
    """For each token, its own ratio, its sequence's geometric mean of those (GSPO), or their product (RLOO)."""
    if level == "token":
        return ratio(logprobs, old_logprobs)
    parts = (logprobs - old_logprobs).split(lengths)
    shared = torch.cat([(it.mean() if level == "sequence_mean" else it.sum()).expand(len(it)) for it in parts])
    return ratio(shared, torch.zeros_like(shared))


def clipped_policy_loss(
    ratios: Tensor, advantages: Tensor, *, clip: float, clip_high: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, and where a clip took the gradient away. `dual_clip` bounds it for negative advantages."""
    plain = -advantages * ratios
    loss = torch.maximum(plain, -advantages * ratios.clamp(1 - clip, 1 + clip_high))
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, loss != plain


def cispo_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, *, clip_high: float) -> tuple[Tensor, Tensor]:
    """CISPO's loss, and where the ratio is capped. The ratio is only a weight, so every token keeps its gradient."""
    return -ratios.detach().clamp(max=1 + clip_high) * advantages * logprobs, ratios > 1 + clip_high


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, *, cap: float) -> Tensor:
    """Corrects for a sampler that is stale or rounds differently, truncated at `cap` to bound the variance."""
    return ratio(old_logprobs, sampler_logprobs).clamp(max=cap)


def outside_band(old_logprobs: Tensor, sampler_logprobs: Tensor, *, low: float, high: float) -> Tensor:
    """Where learner and sampler disagree too much to correct for, as when they route a token to other experts."""
    ratios = ratio(old_logprobs, sampler_logprobs)
    return (ratios < low) | (ratios > high)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, estimator: Literal["k1", "k2", "k3"]) -> Tensor:
    """An estimate of KL(policy || reference) from the sampled token."""
    log_ratio = reference_logprobs - logprobs
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return 0.5 * log_ratio.square()
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def preference_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Bradley and Terry's loss on a reward model's scores. Every tensor is [pairs]."""
    return -torch.nn.functional.logsigmoid(chosen - rejected)


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Every tensor is [pairs], and holds a reply's summed log-prob less the reference's."""
    return preference_loss(beta * chosen, beta * rejected)


def ratio(logprobs: Tensor, base_logprobs: Tensor) -> Tensor:
    return (logprobs - base_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()

"""What a repetition penalty, top-k and top-p do to a distribution. raylrl's samplers apply them in that order."""

import torch
from torch import Tensor


def with_repetition_penalty(logits: Tensor, seen_ids: Tensor, penalties: Tensor) -> Tensor:
    """Returns the logits with each row's repetition penalty applied to the tokens that the row has seen.

    `logits` is [rows, vocabulary], and `penalties` is [rows]. `seen_ids` is [rows, any length], and an id may repeat.
    """
    seen_logits = logits.gather(1, seen_ids)
    lowered = torch.where(seen_logits < 0, seen_logits * penalties[:, None], seen_logits / penalties[:, None])
    return logits.scatter(1, seen_ids, lowered)


def logprobs_after_top_k_top_p(
    logits: Tensor, targets: Tensor, top_ks: Tensor, top_ps: Tensor, *, candidates: int
) -> tuple[Tensor, Tensor]:
    """Returns the log-prob of each row's target token after top-k and then top-p, and whether those cut the target off.

    `logits` is [rows, vocabulary]. Every other tensor, and each result, is [rows]. A top-k of 0 keeps all tokens. A
    target that is cut off gets the log-prob that it would have as one more kept token, so every log-prob is finite.

    Only the likeliest `candidates` tokens are sorted, and no top-k may exceed that number. The *nucleus* is the set of
    tokens that top-p keeps. A nucleus of more than `candidates` tokens is taken to hold exactly top-p of the
    probability, which makes its log-probs wrong by less than 1 / `candidates`.
    """
    top_ks = top_ks[:, None]
    top_ps = top_ps[:, None]
    best_logits = logits.topk(min(candidates, logits.shape[1])).values  # [rows, candidates], the highest first.

    # Top-k keeps the tokens whose logit is at least the k-th highest. Probabilities below are shares of what it keeps.
    lowest_kept_logit = best_logits.gather(1, (top_ks - 1).clamp(0, best_logits.shape[1] - 1))
    lowest_kept_logit = lowest_kept_logit.masked_fill(top_ks == 0, -torch.inf)
    log_total = logits.masked_fill(logits < lowest_kept_logit, -torch.inf).logsumexp(1, keepdim=True)

    # Top-p keeps a token if all the likelier tokens together have less than top-p of the probability.
    best_probabilities = (best_logits - log_total).exp() * (best_logits >= lowest_kept_logit)
    is_in_nucleus = best_probabilities.cumsum(1) - best_probabilities < top_ps
    # If the nucleus is larger than the candidates, their sum falls short of top-p, and `maximum` makes it top-p.
    nucleus_probability = (best_probabilities * is_in_nucleus).sum(1, keepdim=True).maximum(top_ps)
    log_nucleus = nucleus_probability.log()

    target_logit = logits.gather(1, targets[:, None])
    probability_of_likelier = (logits - log_total).exp_().mul_(logits > target_logit).sum(1, keepdim=True)
    is_cut_by_top_k = target_logit < lowest_kept_logit
    is_cut_by_top_p = (probability_of_likelier >= top_ps) & (top_ps < 1)
    is_cut_off = is_cut_by_top_k | is_cut_by_top_p

    logprob_before_top_p = target_logit - log_total
    # A target that is cut off is added to the kept tokens, so that its log-prob is finite.
    log_kept = torch.where(is_cut_off, log_nucleus.logaddexp(logprob_before_top_p), log_nucleus)
    logprobs = logprob_before_top_p - log_kept
    return logprobs[:, 0], is_cut_off[:, 0]

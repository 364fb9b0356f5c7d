"""What a repetition penalty, top-k and top-p make of a distribution, in the order in which both engines apply them."""

import torch
from torch import Tensor


def penalized(logits: Tensor, seen_ids: Tensor, penalties: Tensor) -> Tensor:
    """logits: [rows, vocabulary]; seen_ids: [rows, any], in which an id may repeat; penalties: [rows]."""
    of_seen = logits.gather(1, seen_ids)
    lowered = torch.where(of_seen < 0, of_seen * penalties[:, None], of_seen / penalties[:, None])
    return logits.scatter(1, seen_ids, lowered)


def truncated_logprobs(
    logits: Tensor, targets: Tensor, top_ks: Tensor, top_ps: Tensor, *, candidates: int
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob after top-k and then top-p, and whether those cut the target off.

    logits: [rows, vocabulary]; every other tensor, and each result: [rows]. A top-k of 0 keeps all tokens. A target
    that is cut off gets the log-prob that it would have as one more token kept, so that every log-prob is finite.

    Only the likeliest `candidates` are sorted, and no top-k may exceed their number. A nucleus that is wider than that
    is taken to hold exactly top-p of the mass, which puts its log-probs off by less than 1 / `candidates`.
    """
    best = logits.topk(min(candidates, logits.shape[1])).values
    top_ks, top_ps = top_ks[:, None], top_ps[:, None]
    lowest_kept = best.gather(1, (top_ks - 1).clamp(0, best.shape[1] - 1))
    lowest_kept = lowest_kept.masked_fill(top_ks == 0, -torch.inf)
    log_total = logits.masked_fill(logits < lowest_kept, -torch.inf).logsumexp(1, keepdim=True)

    # Top-p keeps a token if the likelier ones together have less than top-p of what top-k left.
    masses = (best - log_total).exp() * (best >= lowest_kept)
    is_in_nucleus = masses.cumsum(1) - masses < top_ps
    log_nucleus = (masses * is_in_nucleus).sum(1, keepdim=True).maximum(top_ps).log()

    chosen = logits.gather(1, targets[:, None])
    likelier_mass = (logits - log_total).exp_().mul_(logits > chosen).sum(1, keepdim=True)
    is_cut_off = (chosen < lowest_kept) | ((likelier_mass >= top_ps) & (top_ps < 1))
    log_mass = chosen - log_total
    log_kept = torch.where(is_cut_off, log_nucleus.logaddexp(log_mass), log_nucleus)
    return (log_mass - log_kept)[:, 0], is_cut_off[:, 0]

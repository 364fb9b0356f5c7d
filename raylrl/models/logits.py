"""The one definition of the distribution that the sampler draws from and the learner differentiates."""

import torch
from torch import Tensor


def sampling_logits(logits: Tensor, temperatures: Tensor, cannot_stop: Tensor, stop_ids: list[int]) -> Tensor:
    """Tempered, in fp32, and with `min_tokens` applied. logits: [rows, vocabulary]; the other tensors: [rows]."""
    logits = logits / temperatures[:, None].float()
    logits[:, stop_ids] = logits[:, stop_ids].masked_fill(cannot_stop[:, None], -torch.inf)
    return logits

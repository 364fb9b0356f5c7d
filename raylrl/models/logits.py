"""The one definition of the distribution that the sampler draws from and the learner differentiates."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fp32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """hidden: [rows, width]; weight: [vocabulary, width]; returns [rows, vocabulary].

    In bf16, a logit near 20 would be rounded by up to 0.06, and its token's probability be off by as large a share.
    """
    needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    if hidden.is_cuda and hidden.dtype != torch.float32 and not needs_gradient:  # It needs no copy of the weight.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return hidden.float() @ weight.float().T


def use_fp32_head(model: Any) -> None:
    """Makes a transformers model's own head give fp32 logits, with any adapter that it has."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    head.forward = partial(_head_forward, head)


def _head_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = fp32_logits(hidden.flatten(0, -2), head.weight).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


def plain_logprobs(model: Any, ids: Tensor) -> Tensor:
    """By the model's own forward pass. ids: [tokens]; returns [tokens - 1], for each token after the first."""
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def sampling_logits(logits: Tensor, temperatures: Tensor, cannot_stop: Tensor, stop_ids: list[int]) -> Tensor:
    """Tempered, in fp32, and with `min_tokens` applied. logits: [rows, vocabulary]; the other tensors: [rows]."""
    logits = logits / temperatures[:, None].float()
    logits[:, stop_ids] = logits[:, stop_ids].masked_fill(cannot_stop[:, None], -torch.inf)
    return logits

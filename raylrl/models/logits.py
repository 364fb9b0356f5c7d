"""Computes logits and log-probs in the same way for the engine that samples and for the learner that trains.

Logits are always computed in fp32. In bf16, a logit near 20 would be rounded by up to 0.06, and its token's probability
would be off by up to 6%.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fp32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """Returns the logits in fp32: [rows, vocabulary]. hidden: [rows, width]; weight: [vocabulary, width]."""
    needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    if hidden.is_cuda and hidden.dtype != torch.float32 and not needs_gradient:
        # This product gives fp32 without making an fp32 copy of the weight.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return hidden.float() @ weight.float().T


def use_fp32_head(model: Any) -> None:
    """Makes a transformers model's output head give fp32 logits. Any adapter on the head still applies."""
    head = model.get_output_embeddings()
    linear_layer = getattr(head, "base_layer", head)  # peft wraps an adapted layer, and keeps it as `base_layer`.
    linear_layer.forward = partial(_fp32_head_forward, linear_layer)


def _fp32_head_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Returns the head's logits: [..., vocabulary]. hidden: [..., width]."""
    hidden_rows = hidden.flatten(0, -2)
    logits = fp32_logits(hidden_rows, head.weight).unflatten(0, hidden.shape[:-1])
    if head.bias is None:
        return logits
    return logits + head.bias


def plain_logprobs(model: Any, ids: Tensor) -> Tensor:
    """Returns the log-prob of each token after the first, by the model's own forward pass: [tokens - 1].

    ids: [tokens].
    """
    input_ids = ids[None, :-1]
    target_ids = ids[1:, None]
    logits = model(input_ids=input_ids, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, target_ids)[:, 0]


def sampling_logits(logits: Tensor, temperatures: Tensor, cannot_stop: Tensor, stop_ids: list[int]) -> Tensor:
    """Returns the logits in fp32, divided by each row's temperature, and with stop tokens banned where `cannot_stop`.

    A row cannot stop while its reply is shorter than `min_tokens`.
    logits: [rows, vocabulary]; the other tensors: [rows].
    """
    logits = logits / temperatures[:, None].float()
    logits[:, stop_ids] = logits[:, stop_ids].masked_fill(cannot_stop[:, None], -torch.inf)
    return logits

"""Causal attention for the last tokens of one sequence, on any device.

In bf16 on a CPU it is made of matrix products, a block of queries at a time. Those use the processor's bf16
instructions, which SDPA hardly does. The backward pass computes each block's weights again, so memory stays linear.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

QUERIES_PER_BLOCK = 112


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """query: [queries, heads, dim]; key and value: [keys, key heads, dim]. Returns the query's shape."""
    if query.is_cpu and query.dtype == torch.bfloat16:
        return by_blocks(query, key, value, scale or query.shape[-1] ** -0.5)
    if query.is_cuda:  # The one CUDA kernel that takes fp32 has no grouped heads.
        key, value = (it.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for it in (key, value))
    q, k, v = (it.transpose(0, 1)[None] for it in (query, key, value))
    mask = causal_lower_right(len(query), len(key))
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])[0].transpose(
        0, 1
    )


def by_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return _ByBlocks.apply(query, key, value, scale)


class _ByBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output, shifts = torch.empty_like(query, memory_format=torch.contiguous_format), []
        for rows, q, k, v in _blocks(query, key, value):
            # Scores are rounded as they leave the product. Near zero, those that matter lose the least.
            shifts.append(_scores(q, k, q.new_zeros(()), scale, rows).amax(-1, keepdim=True).neg_())
            _store(output[rows], _scores(q, k, shifts[-1], scale, rows).softmax(-1) @ v)
        ctx.save_for_backward(query, key, value, *shifts)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *shifts = ctx.saved_tensors
        query_grad = torch.empty_like(query, memory_format=torch.contiguous_format)
        key_grad, value_grad = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        for (rows, q, k, v), shift in zip(_blocks(query, key, value), shifts, strict=True):
            weights, output_grad = _scores(q, k, shift, ctx.scale, rows).softmax(-1), _grouped(upstream[rows], len(k))
            score_grad = torch._softmax_backward_data(output_grad @ v.mT, weights, -1, weights.dtype)
            _store(query_grad[rows], (score_grad @ k).mul_(ctx.scale))
            key_grad[: k.shape[1]].add_((q.mT @ score_grad).permute(2, 0, 1), alpha=ctx.scale)
            value_grad[: k.shape[1]].add_((output_grad.mT @ weights).permute(2, 0, 1))
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None


def _blocks(query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block's rows and queries, and the [key heads, keys, dim] keys and values that it can see."""
    count = -(-len(query) // QUERIES_PER_BLOCK)
    for number in range(count):
        rows = slice(len(query) * number // count, len(query) * (number + 1) // count)
        k, v = (it[: len(key) - len(query) + rows.stop].transpose(0, 1).contiguous() for it in (key, value))
        yield rows, _grouped(query[rows], len(k)), k, v


def _scores(q: Tensor, k: Tensor, shift: Tensor, scale: float, rows: slice) -> Tensor:
    count, scores = rows.stop - rows.start, torch.baddbmm(shift, q, k.mT, alpha=scale)
    scores.unflatten(1, (-1, count))[..., -count:].add_(q.new_full((count, count), -torch.inf).triu_(1))
    return scores


def _grouped(by_token: Tensor, key_heads: int) -> Tensor:
    """Heads that share keys pose as one head's queries: [tokens, heads, dim] to [key heads, queries, dim]."""
    return by_token.transpose(0, 1).reshape(key_heads, -1, by_token.shape[-1]).contiguous()


def _store(by_token: Tensor, grouped: Tensor) -> None:
    by_token.copy_(grouped.view(by_token.shape[1], len(by_token), -1).transpose(0, 1))

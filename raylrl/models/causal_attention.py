"""Causal attention for the last tokens of one sequence, on any device.

In bf16 on a CPU it is made of matrix products, a block of queries at a time. Those use the processor's bf16
instructions, which SDPA hardly does. SDPA also has no windows, soft caps or sinks, so those go a block at a time
on any device. The backward pass computes each block's weights again, so memory stays linear.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

QUERIES_PER_BLOCK = 112
MAX_MASKED_QUERIES = 256


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None
    """A query sees this many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: a further score in each softmax, whose weight goes to no value."""

    @staticmethod
    def of(query: Tensor, options: Mapping[str, Any]) -> "Scoring":
        """From the keyword arguments that transformers gives an attention function."""
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        return Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))

    def weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        """scores: [..., key heads, heads that share each, keys], already scaled. `mask` is added to them."""
        scores = (self.softcap * (scores / self.softcap).tanh() if self.softcap else scores) + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(*scores.shape[-3:-1], 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def as_wide_as(key: Tensor, value: Tensor) -> Tensor:
    """Latent attention has narrower values than keys, which fused kernels refuse. This pads them with zeros."""
    return pad(value, (0, missing)) if (missing := key.shape[-1] - value.shape[-1]) > 0 else value


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """query: [queries, heads, dim]; key and value: [keys, key heads, dim]. Returns the query's shape."""
    if scoring.softcap or scoring.sinks is not None or len(key) > (scoring.window or len(key)):
        return _explicit_by_blocks(query, key, value, scoring)
    # On a CPU, SDPA would keep a mask over all pairs of tokens for a branch that follows a prefix.
    if query.is_cpu and (query.dtype == torch.bfloat16 or MAX_MASKED_QUERIES < len(query) < len(key)):
        return by_blocks(query, key, value, scoring.scale)
    if query.is_cuda:  # The one CUDA kernel that takes fp32 has no grouped heads.
        key, value = (it.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for it in (key, value))
    q, k, v = (it.transpose(0, 1)[None] for it in (query, key, value))
    mask = causal_lower_right(len(query), len(key))
    output = scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1])
    return output[0].transpose(0, 1)


def explicit_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The formula as it stands, in fp32. It holds a score for every pair of a query and a key."""
    places = torch.arange(len(key), device=key.device)
    ages = places[len(key) - len(query) :, None] - places
    mask = torch.where((ages < 0) | (ages >= (scoring.window or len(key))), -torch.inf, 0.0)[:, None, None]
    scores = torch.einsum("qhgd,khd->qhgk", query.float().unflatten(1, (key.shape[1], -1)) * scoring.scale, key.float())
    return torch.einsum("qhgk,khd->qhgd", scoring.weights(scores, mask), value.float()).flatten(1, 2).to(query.dtype)


def _explicit_by_blocks(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Each block of queries reads only the keys in its window."""
    outputs, end, key, value = [], len(key) - len(query), key.float(), value.float()
    for block in query.split(QUERIES_PER_BLOCK):
        seen = slice(max(end + 1 - scoring.window, 0) if scoring.window else 0, end := end + len(block))
        outputs.append(
            checkpoint(
                explicit_attention,
                block,
                key[seen],
                value[seen],
                scoring,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        )
    return torch.cat(outputs)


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

"""Computes causal attention for one sequence, on any device. The queries are the last tokens of that sequence.

There are three implementations, and `causal_attention` chooses among them:

- torch's `scaled_dot_product_attention` (SDPA) is the default.
- `explicit_attention` is the plain formula. It supports sliding windows, soft caps and sinks, which SDPA does not.
- `attention_by_blocks` is made of matrix products. On a CPU, matrix products use the processor's bf16
  instructions, whereas SDPA hardly uses them.

The last two run on a block of queries at a time, and their backward pass computes each block's weights again. So their
memory grows linearly with the sequence's length.

Several query heads may share one key head. The query heads that do so are called a *group*.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

QUERIES_PER_BLOCK = 112
# If there are more keys than queries, SDPA on a CPU builds a [queries, keys] mask. So it is not used in that case for
# more than this many queries.
MAX_MASKED_QUERIES = 256


class AttentionScoring(NamedTuple):
    """How one layer turns the products of queries and keys into attention weights."""

    scale: float
    window: int | None = None
    """The number of keys that a query sees, its own included."""
    softcap: float | None = None
    """If set, a tanh squeezes the scores to between minus and plus this bound."""
    sinks: Tensor | None = None
    """[heads]: a further score in each head's softmax, whose weight goes to no value."""

    @staticmethod
    def of(query: Tensor, options: Mapping[str, Any]) -> "AttentionScoring":
        """Returns the scoring that `options`, the keyword arguments of a transformers attention function, describe."""
        head_dim = query.shape[-1]
        return AttentionScoring(
            scale=options.get("scaling") or head_dim**-0.5,
            window=options.get("sliding_window"),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),  # This is transformers' name for the sinks.
        )

    def weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Returns the attention weights, in the shape of `scores`.

        scores: [..., key heads, group, keys], already scaled. `mask` is added to the scores.
        """
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        scores = scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        key_heads, group_size = scores.shape[-3:-1]
        sink_scores = self.sinks.to(scores.dtype).view(key_heads, group_size, 1).expand(*scores.shape[:-1], 1)
        weights_with_sink = torch.cat([scores, sink_scores], dim=-1).softmax(-1)
        return weights_with_sink[..., :-1]


def pad_value_to_key_width(key: Tensor, value: Tensor) -> Tensor:
    """Returns `value`, padded with zeros to the last dimension of `key`.

    Latent attention has narrower values than keys, which fused kernels refuse.
    """
    missing_columns = key.shape[-1] - value.shape[-1]
    if missing_columns > 0:
        return pad(value, (0, missing_columns))
    return value


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scoring: AttentionScoring) -> Tensor:
    """Returns the attention's output, in the shape of `query`.

    query: [queries, heads, dim]; key and value: [keys, key heads, dim].
    """
    window_hides_keys = scoring.window and len(key) > scoring.window
    if scoring.softcap or scoring.sinks is not None or window_hides_keys:
        return _explicit_attention_in_blocks(query, key, value, scoring)
    needs_large_mask = MAX_MASKED_QUERIES < len(query) < len(key)
    if query.is_cpu and (query.dtype == torch.bfloat16 or needs_large_mask):
        return attention_by_blocks(query, key, value, scoring.scale)
    return _sdpa_attention(query, key, value, scoring.scale)


def _sdpa_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if query.is_cuda:  # SDPA's only fused CUDA kernel for fp32 cannot share a key head among a group.
        group_size = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    # SDPA takes and returns [batch, heads, tokens, dim].
    output = scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        causal_lower_right(len(query), len(key)),  # This mask lines up the last query with the last key.
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[0].transpose(0, 1)


def explicit_attention(query: Tensor, key: Tensor, value: Tensor, scoring: AttentionScoring) -> Tensor:
    """Computes `causal_attention` by the plain formula, in fp32. It holds a score for every query with every key."""
    key_positions = torch.arange(len(key), device=key.device)
    query_positions = key_positions[len(key) - len(query) :]
    distances = query_positions[:, None] - key_positions  # [queries, keys]
    window = scoring.window or len(key)
    is_hidden = (distances < 0) | (distances >= window)
    mask = torch.where(is_hidden, -torch.inf, 0.0)[:, None, None]  # [queries, 1, 1, keys]

    # In the einsums, q is queries, h is key heads, g is the query heads in a group, d is dim, and k is keys.
    key_heads = key.shape[1]
    scaled_query = query.float().unflatten(1, (key_heads, -1)) * scoring.scale
    scores = torch.einsum("qhgd,khd->qhgk", scaled_query, key.float())
    output = torch.einsum("qhgk,khd->qhgd", scoring.weights(scores, mask), value.float())
    return output.flatten(1, 2).to(query.dtype)


def _explicit_attention_in_blocks(query: Tensor, key: Tensor, value: Tensor, scoring: AttentionScoring) -> Tensor:
    """Runs `explicit_attention` on each block of queries, with only the keys that the block can see."""
    key = key.float()
    value = value.float()
    outputs = []
    block_start = len(key) - len(query)  # This is the position of the block's first query in the sequence.
    for query_block in query.split(QUERIES_PER_BLOCK):
        block_end = block_start + len(query_block)
        first_visible_key = 0
        if scoring.window:
            first_visible_key = max(block_start + 1 - scoring.window, 0)
        visible = slice(first_visible_key, block_end)
        output = checkpoint(
            explicit_attention,
            query_block,
            key[visible],
            value[visible],
            scoring,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        outputs.append(output)
        block_start = block_end
    return torch.cat(outputs)


def attention_by_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Computes `causal_attention` by matrix products in the inputs' dtype, with no window, soft cap or sinks."""
    return _AttentionByBlocks.apply(query, key, value, scale)


class _Block(NamedTuple):
    """Consecutive queries, with the keys and values that they can see."""

    rows: slice
    """The block's place among all the queries."""
    query: Tensor
    """[key heads, group * block's queries, dim]"""
    key: Tensor
    """[key heads, visible keys, dim]"""
    value: Tensor
    """[key heads, visible keys, dim]"""

    def scores(self, scale: float, shift: Tensor) -> Tensor:
        """Returns the scaled scores plus `shift`, masked: [key heads, group * block's queries, visible keys]."""
        query_count = self.rows.stop - self.rows.start
        scores = torch.baddbmm(shift, self.query, self.key.mT, alpha=scale)
        # Only the block's own keys, which are the last visible ones, can come after one of its queries.
        causal_mask = self.query.new_full((query_count, query_count), -torch.inf).triu_(1)
        scores_by_head = scores.unflatten(1, (-1, query_count))  # A view: [key heads, group, queries, visible keys].
        scores_by_head[..., -query_count:].add_(causal_mask)
        return scores


class _AttentionByBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        shifts = []
        for block in _split_into_blocks(query, key, value):
            # The product rounds its scores to the inputs' dtype, and the error is smallest near zero. Each query's
            # largest scores matter most, so the scores are computed twice: once to find the largest, and again with a
            # shift that brings the largest to zero. A shift does not change a softmax.
            no_shift = block.query.new_zeros(())
            shift = block.scores(scale, no_shift).amax(-1, keepdim=True).neg_()
            shifts.append(shift)
            block_output = block.scores(scale, shift).softmax(-1) @ block.value
            _copy_ungrouped(block_output, destination=output[block.rows])
        ctx.save_for_backward(query, key, value, *shifts)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *shifts = ctx.saved_tensors
        query_grad = torch.empty_like(query, memory_format=torch.contiguous_format)
        # These two are sums over the blocks, so they are kept in fp32.
        key_grad = torch.zeros_like(key, dtype=torch.float32)
        value_grad = torch.zeros_like(value, dtype=torch.float32)
        for block, shift in zip(_split_into_blocks(query, key, value), shifts, strict=True):
            key_heads, visible_keys, _ = block.key.shape
            weights = block.scores(ctx.scale, shift).softmax(-1)
            block_output_grad = _grouped(output_grad[block.rows], key_heads)
            weight_grad = block_output_grad @ block.value.mT
            # This private function is autograd's own backward pass of a softmax, here over the last dimension.
            score_grad = torch._softmax_backward_data(weight_grad, weights, -1, weights.dtype)

            block_query_grad = (score_grad @ block.key).mul_(ctx.scale)
            _copy_ungrouped(block_query_grad, destination=query_grad[block.rows])
            # Each of these products is [key heads, dim, visible keys], and is permuted to the keys' own layout.
            key_grad[:visible_keys].add_((block.query.mT @ score_grad).permute(2, 0, 1), alpha=ctx.scale)
            value_grad[:visible_keys].add_((block_output_grad.mT @ weights).permute(2, 0, 1))
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None


def _split_into_blocks(query: Tensor, key: Tensor, value: Tensor) -> Iterator[_Block]:
    """Yields blocks of nearly equal size, each with at most `QUERIES_PER_BLOCK` queries."""
    block_count = math.ceil(len(query) / QUERIES_PER_BLOCK)
    prefix_length = len(key) - len(query)
    key_heads = key.shape[1]
    for index in range(block_count):
        rows = slice(len(query) * index // block_count, len(query) * (index + 1) // block_count)
        visible_keys = prefix_length + rows.stop
        block_key = key[:visible_keys].transpose(0, 1).contiguous()
        block_value = value[:visible_keys].transpose(0, 1).contiguous()
        yield _Block(rows, _grouped(query[rows], key_heads), block_key, block_value)


def _grouped(by_token: Tensor, key_heads: int) -> Tensor:
    """Turns [tokens, heads, dim] into [key heads, group * tokens, dim], so that a group poses as one head's queries."""
    return by_token.transpose(0, 1).reshape(key_heads, -1, by_token.shape[-1]).contiguous()


def _copy_ungrouped(grouped: Tensor, destination: Tensor) -> None:
    """Copies [key heads, group * tokens, dim] into `destination`, which is [tokens, heads, dim]."""
    tokens, heads, _ = destination.shape
    destination.copy_(grouped.view(heads, tokens, -1).transpose(0, 1))

"""Attention over a packed tree. Each branch gathers its sequence's keys and values; no mask spans the pack."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from raylrl.learner.packing import Pack, pack
from raylrl.models.causal_attention import causal_attention
from raylrl.records import Example

TREE_ATTENTION = "raylrl_tree"
MAX_RELATIVE_ERROR = 0.05  # Rounding in bf16 gives under 0.01. Attending to the wrong keys gives about 1.

# query: [tokens, heads, dim]; key and value: [keys, key heads, dim], already gathered. Returns the query's shape.
Kernel = Callable[[Tensor, Tensor, Tensor, Pack, float | None], Tensor]


def branch_by_branch(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scale: float | None) -> Tensor:
    """Runs on any device and in any dtype."""
    splits = query.split(tree.branch_lengths), key.split(tree.key_lengths), value.split(tree.key_lengths)
    return torch.cat([causal_attention(q, k, v, scale) for q, k, v in zip(*splits, strict=True)])


def variable_length(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scale: float | None) -> Tensor:
    """One FlashAttention call for the pack. It aligns a causal mask to the last key, as a branch needs."""
    from torch.nn.attention.varlen import varlen_attn

    query_starts, key_starts = tree.starts
    longest = max(tree.branch_lengths), max(tree.key_lengths)
    # The kernel always takes grouped heads. GPU images with torch 2.11 have no argument to say so.
    grouped: dict[str, Any] = {"enable_gqa": True} if _names_grouping(varlen_attn) else {}
    output = varlen_attn(
        query, key, value, query_starts, key_starts, *longest, scale=scale, window_size=(-1, 0), **grouped
    )
    assert isinstance(output, Tensor)
    return output


@cache
def _names_grouping(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in signature(kernel).parameters


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: Pack,
    kernel: Kernel,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """In transformers' convention: [1, heads, tokens, dim] in, and [1, tokens, heads, dim] out."""
    dtype = value.dtype
    query, key, value = (it.squeeze(0).transpose(0, 1) for it in (query, key, value))
    if len(tree.key_index) > len(key):  # Gathered in fp32, as a shared token's gradient is a sum over many branches.
        key, value = (it.float().index_select(0, tree.key_index) for it in (key, value))
    return kernel(query, key.to(dtype), value.to(dtype), tree, scaling)[None], None


def kernel_fault(kernel: Kernel, config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries `kernel` on a small tree against explicit softmax attention, gradients included. None if they agree."""
    sequences = [[*range(40), *range(100 * branch, 100 * branch + 9 * branch)] for branch in (1, 2, 3)]
    tree = pack([Example(np.array(ids), prompt_length=40) for ids in sequences]).to(device)
    heads, tokens = config.num_attention_heads, len(tree.input_ids)
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, count, tokens, dim, generator=generator).to(device, dtype).requires_grad_()
        for count in (heads, config.num_key_value_heads, config.num_key_value_heads, heads)
    )

    def outcome(candidate: Kernel) -> list[Tensor]:
        output, _ = tree_attention(None, inputs[0], inputs[1], inputs[2], None, tree=tree, kernel=candidate)
        return [output, *torch.autograd.grad(output, inputs, upstream.transpose(1, 2))]

    try:
        return mismatch(outcome(kernel), outcome(_explicit))
    except (RuntimeError, ValueError, TypeError) as error:
        return str(error)


def mismatch(fast: list[Tensor], naive: list[Tensor]) -> str | None:
    """None if rounding explains how each tensor differs from its naive one."""
    pairs = [(actual.float(), expected.float()) for actual, expected in zip(fast, naive, strict=True)]
    worst = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    return None if worst <= MAX_RELATIVE_ERROR else f"it is off by {worst:.0%}"


def _explicit(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scale: float | None) -> Tensor:
    key, value = (it.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1) for it in (key, value))
    outputs = []
    splits = query.float().split(tree.branch_lengths), key.split(tree.key_lengths), value.split(tree.key_lengths)
    for q, k, v in zip(*splits, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        future = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), v))
    return torch.cat(outputs).to(query.dtype)


AttentionInterface.register(TREE_ATTENTION, tree_attention)

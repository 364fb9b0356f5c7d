"""Attention over a packed tree. Each branch gathers its sequence's keys and values; no mask spans the pack."""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from raylrl.errors import first_line
from raylrl.learner.compiling import compiled
from raylrl.learner.packing import Pack, pack
from raylrl.models.architecture import AttentionLayer
from raylrl.models.causal_attention import Scoring, as_wide_as, causal_attention, explicit_attention
from raylrl.records import Example

TREE_ATTENTION = "raylrl_tree"
MAX_RELATIVE_ERROR = 0.05  # Rounding in bf16 gives under 0.01. Attending to the wrong keys gives about 1.
MAX_FLASH_HEAD_DIM = 256
MIN_FLEX_TOKENS = 256  # Two of FlexAttention's blocks.
A100_SHARED_BYTES = 163 * 1024

# query: [tokens, heads, dim]; key and value: [keys, key heads, dim], already gathered. Returns the query's shape.
Kernel = Callable[[Tensor, Tensor, Tensor, Pack, Scoring], Tensor]


def branch_by_branch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Pack,
    scoring: Scoring,
    attend: Callable[..., Tensor] = causal_attention,
) -> Tensor:
    """Runs on any device and in any dtype."""
    splits = query.split(tree.branch_lengths), key.split(tree.key_lengths), value.split(tree.key_lengths)
    return torch.cat([attend(q, k, v, scoring) for q, k, v in zip(*splits, strict=True)])


def fused(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: Scoring) -> Tensor:
    """One kernel for the pack, on CUDA. FlashAttention has windows, but no soft cap, sinks or very large heads."""
    fits_flash = not scoring.softcap and scoring.sinks is None and query.shape[-1] <= MAX_FLASH_HEAD_DIM
    return (variable_length if fits_flash else flex)(query, key, value, tree, scoring)


def variable_length(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: Scoring) -> Tensor:
    """FlashAttention aligns its causal mask and its window to the last key, as a branch needs."""
    from torch.nn.attention.varlen import varlen_attn

    query_starts, key_starts = tree.starts
    longest, window = (max(tree.branch_lengths), max(tree.key_lengths)), (scoring.window or 0) - 1
    # The kernel always takes grouped heads. GPU images with torch 2.11 have no argument to say so.
    grouped: dict[str, Any] = {"enable_gqa": True} if _names_grouping(varlen_attn) else {}
    output = varlen_attn(
        query, key, value, query_starts, key_starts, *longest, scale=scoring.scale, window_size=(window, 0), **grouped
    )
    assert isinstance(output, Tensor)
    return output


@cache
def _names_grouping(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in signature(kernel).parameters


def flex(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: Scoring) -> Tensor:
    """FlexAttention. Each query sees one run of the gathered keys, so its blocks of other keys are skipped."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    tokens = len(query)
    query, key, value = (_padded(tensor).transpose(0, 1)[None] for tensor in (query, key, value))
    if scoring.window not in tree.block_masks:
        tree.block_masks[scoring.window] = _block_mask(tree, scoring.window, key.shape[2])
    output, sums = _compiled_on(query.device, flex_attention)(
        query,
        key,
        value,
        score_mod=_capped(scoring.softcap) if scoring.softcap else None,
        block_mask=tree.block_masks[scoring.window],
        scale=scoring.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
        kernel_options=_flex_tiles(query),
    )
    if scoring.sinks is not None:  # A sink only adds to the softmax's denominator.
        output = output * (sums.lse - scoring.sinks[:, None]).sigmoid()[..., None].to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)


def _block_mask(tree: Pack, window: int | None, keys: int) -> Any:
    """A query sees the keys from `first` to `last`. One that is only padding sees the first key."""
    from torch.nn.attention.flex_attention import create_block_mask

    query_starts, key_starts = tree.starts
    branches = torch.repeat_interleave(query_starts.diff(), output_size=len(tree.position_ids))
    own = key_starts[branches] + tree.position_ids
    first = _padded(own - tree.position_ids.clamp(max=(window or keys) - 1))
    last = _padded(own)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    return _compiled_on(own.device, create_block_mask)(is_seen, None, None, len(last), keys, own.device)


def _padded(tensor: Tensor) -> Tensor:
    """tensor: [tokens, ...]. Returns a contiguous copy, with rows of zeros up to `MIN_FLEX_TOKENS`.

    Otherwise torch would compile FlexAttention anew for each kind of view, and take another kernel for a short pack.
    """
    padding = tensor.new_zeros(max(MIN_FLEX_TOKENS - len(tensor), 0), *tensor.shape[1:])
    return torch.cat([tensor, padding]).contiguous()


def _flex_tiles(query: Tensor) -> dict[str, Any]:
    """torch tiles its kernels for an A100. With large heads, those tiles overfill a smaller card's shared memory."""
    if not query.is_cuda or query.shape[-1] <= 128:
        return {}
    card: Any = torch.cuda.get_device_properties(query.device)
    if card.shared_memory_per_block_optin >= A100_SHARED_BYTES and query.shape[-1] <= 256:
        return {}
    side = 32 if query.shape[-1] <= 256 else 16
    forward = {"fwd_BLOCK_M": side, "fwd_BLOCK_N": side, "fwd_num_stages": 2}
    backward = {"bwd_BLOCK_M1": side, "bwd_BLOCK_N1": side, "bwd_BLOCK_M2": side, "bwd_BLOCK_N2": side}
    return forward | backward | {"bwd_num_stages": 1}


@cache
def _compiled_on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    return compiled(function) if device.type == "cuda" else function  # A CPU only checks the arithmetic.


@cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *place: softcap * (score / softcap).tanh()


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: Pack,
    kernel: Kernel,
    **options: Any,
) -> tuple[Tensor, None]:
    """In transformers' convention: [1, heads, tokens, dim] in, and [1, tokens, heads, dim] out."""
    dtype, width, scoring = value.dtype, value.shape[-1], Scoring.of(query, options)
    query, key, value = (it.squeeze(0).transpose(0, 1) for it in (query, key, as_wide_as(key, value)))
    if len(tree.key_index) > len(key):  # Gathered in fp32, as a shared token's gradient is a sum over many branches.
        key, value = (it.float().index_select(0, tree.key_index) for it in (key, value))
    return kernel(query, key.to(dtype), value.to(dtype), tree, scoring)[None, ..., :width], None


def trial_examples() -> list[Example]:
    """A small tree: three replies to one prompt, a reply that forks from another's first token, and another prompt."""
    sequences = [[*range(3, 43), *range(100 * branch, 100 * branch + 9 * branch)] for branch in (1, 2, 3)]
    sequences += [[*sequences[-1][:41], 7, 8, 9], [*range(50, 91), 5]]
    return [Example(np.array(ids), prompt_length=40) for ids in sequences]


def kernel_fault(kernel: Kernel, layer: AttentionLayer, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries `kernel` on a small tree against explicit softmax attention, gradients included. None if they agree."""
    tree, generator = pack(trial_examples()).to(device), torch.Generator().manual_seed(0)
    upstream, *inputs = (
        torch.randn(1, count, len(tree.input_ids), layer.head_dim, generator=generator)
        .to(device, dtype)
        .requires_grad_()
        for count in (layer.heads, layer.heads, layer.key_heads, layer.key_heads)
    )
    options: dict[str, Any] = {"sliding_window": layer.window and 13, "softcap": layer.softcap and 1.0}
    if layer.has_sinks:
        options["s_aux"] = torch.linspace(1, 4, layer.heads).to(device, dtype).requires_grad_()
        inputs.append(options["s_aux"])

    def outcome(candidate: Kernel) -> list[Tensor]:
        output, _ = tree_attention(None, inputs[0], inputs[1], inputs[2], None, tree=tree, kernel=candidate, **options)
        return [output, *torch.autograd.grad(output, inputs, upstream.transpose(1, 2))]

    try:
        return mismatch(outcome(kernel), outcome(partial(branch_by_branch, attend=explicit_attention)))
    except Exception as error:  # A machine without a compiler fails in many ways.
        return first_line(error)


def mismatch(fast: list[Tensor], naive: list[Tensor]) -> str | None:
    """None if rounding explains how each tensor differs from its naive one."""
    pairs = [(actual.float(), expected.float()) for actual, expected in zip(fast, naive, strict=True)]
    worst = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    return None if worst <= MAX_RELATIVE_ERROR else f"it is off by {worst:.0%}"


# A compiled layer calls it as it is. Traced, it would be compiled anew for each shape of tree.
AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(tree_attention))

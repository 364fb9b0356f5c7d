"""Attention over a *tree*: a `Pack`, which stores several sequences in one row and their shared prefixes only once.

A *branch* is the run of tokens that one sequence adds to the tree. Each branch gathers a copy of the keys and values of
its whole sequence, and attends causally to that copy, so no mask spans the whole pack. A *kernel* is one way to compute
this. `per_branch_attention` runs anywhere, and `fused_attention` is fast on CUDA, where `kernel_fault` checks it at
start-up.

In shapes, [tokens] counts the stored tokens, and [keys] counts the gathered copies. `Pack.key_index`, [keys], says
which stored token each copy is made from. `Pack.key_lengths` has each branch's number of copies.
"""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from raylrl.errors import first_line
from raylrl.learner.compiling import compile_for_any_size
from raylrl.learner.packing import Pack, pack_examples
from raylrl.models.architecture import AttentionLayer
from raylrl.models.causal_attention import (
    AttentionScoring,
    causal_attention,
    explicit_attention,
    pad_value_to_key_width,
)
from raylrl.records import Example

TREE_ATTENTION = "raylrl_tree"  # transformers knows `tree_attention` by this name.
MAX_RELATIVE_ERROR = 0.05  # Rounding in bf16 gives an error under 0.01. Attending to the wrong keys gives about 1.
MAX_FLASH_HEAD_DIM = 256
MIN_FLEX_TOKENS = 256  # This is two of FlexAttention's blocks.

# torch chooses FlexAttention's tiles for an A100's shared memory. With heads of up to SMALL_HEAD_DIM, those tiles fit
# any GPU. With heads of up to LARGE_HEAD_DIM, they fit only a GPU that has as much shared memory as an A100.
SMALL_HEAD_DIM = 128
LARGE_HEAD_DIM = 256
A100_SHARED_BYTES = 163 * 1024

# In the check of a kernel, the window and the soft cap are small enough to matter on short random sequences.
TRIAL_WINDOW = 13
TRIAL_SOFTCAP = 1.0

Kernel = Callable[[Tensor, Tensor, Tensor, Pack, AttentionScoring], Tensor]
"""Takes the query, [tokens, heads, dim], and the gathered key and value, [keys, key heads, dim].

`AttentionScoring` has the layer's scale, and any sliding window, soft cap and attention sinks. The result has the
query's shape.
"""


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
    """Computes attention for transformers. Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim].

    The signature is that of transformers' attention functions. The second result would be the attention weights.
    """
    dtype = value.dtype
    value_dim = value.shape[-1]
    scoring = AttentionScoring.of(query, options)
    # Fused kernels refuse values that are narrower than keys, so those are padded.
    value = pad_value_to_key_width(key, value)
    query = query.squeeze(0).transpose(0, 1)
    key = key.squeeze(0).transpose(0, 1)
    value = value.squeeze(0).transpose(0, 1)
    has_shared_tokens = len(tree.key_index) > len(key)
    if has_shared_tokens:  # The copies are made in fp32, because a shared token's gradient is a sum over many branches.
        key = key.float().index_select(0, tree.key_index)
        value = value.float().index_select(0, tree.key_index)
    output = kernel(query, key.to(dtype), value.to(dtype), tree, scoring)
    return output[None, ..., :value_dim], None


def per_branch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Pack,
    scoring: AttentionScoring,
    attend: Callable[..., Tensor] = causal_attention,
) -> Tensor:
    """A kernel that calls `attend` once for each branch. It runs on any device and in any dtype."""
    queries = query.split(tree.branch_lengths)
    keys = key.split(tree.key_lengths)
    values = value.split(tree.key_lengths)
    outputs = []
    for branch_query, branch_key, branch_value in zip(queries, keys, values, strict=True):
        outputs.append(attend(branch_query, branch_key, branch_value, scoring))
    return torch.cat(outputs)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: AttentionScoring) -> Tensor:
    """A kernel for CUDA that computes the whole pack at once: FlashAttention where it can, and else FlexAttention."""
    # FlashAttention supports sliding windows, but not a soft cap, sinks or very large heads.
    fits_flash = not scoring.softcap and scoring.sinks is None and query.shape[-1] <= MAX_FLASH_HEAD_DIM
    if fits_flash:
        return flash_attention_kernel(query, key, value, tree, scoring)
    return flex_attention_kernel(query, key, value, tree, scoring)


def flash_attention_kernel(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: AttentionScoring) -> Tensor:
    """A kernel that uses FlashAttention, which aligns its causal mask and window to the last key, as a branch needs."""
    from torch.nn.attention.varlen import varlen_attn

    # Where each branch begins among the queries, and among the gathered keys.
    query_starts, key_starts = tree.cumulative_lengths
    earlier_keys_seen = scoring.window - 1 if scoring.window else -1  # To the kernel, -1 means no limit.
    # The kernel always accepts fewer key heads than query heads. torch 2.11, in some GPU images, has no flag for it.
    grouped_heads: dict[str, Any] = {"enable_gqa": True} if _has_gqa_argument(varlen_attn) else {}
    output = varlen_attn(
        query,
        key,
        value,
        query_starts,
        key_starts,
        max(tree.branch_lengths),
        max(tree.key_lengths),
        scale=scoring.scale,
        window_size=(earlier_keys_seen, 0),  # Seeing 0 later keys makes the attention causal.
        **grouped_heads,
    )
    assert isinstance(output, Tensor)
    return output


@cache
def _has_gqa_argument(function: Callable[..., Any]) -> bool:
    return "enable_gqa" in signature(function).parameters


def flex_attention_kernel(query: Tensor, key: Tensor, value: Tensor, tree: Pack, scoring: AttentionScoring) -> Tensor:
    """A kernel that uses FlexAttention. Each query sees one run of the gathered keys, so other blocks are skipped."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    token_count = len(query)
    # FlexAttention takes [1, heads, tokens, dim].
    query = _padded(query).transpose(0, 1)[None]
    key = _padded(key).transpose(0, 1)[None]
    value = _padded(value).transpose(0, 1)[None]
    if scoring.window not in tree.block_masks:  # The pack keeps each window's mask, for later layers to reuse.
        tree.block_masks[scoring.window] = _block_mask(tree, scoring.window, key_count=key.shape[2])
    attend = _compiled_on(query.device, flex_attention)
    output, auxiliary = attend(
        query,
        key,
        value,
        score_mod=_soft_cap(scoring.softcap) if scoring.softcap else None,
        block_mask=tree.block_masks[scoring.window],
        scale=scoring.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),  # This asks for the log-sum-exp of each query's scores.
        kernel_options=_flex_tiles(query),
    )
    if scoring.sinks is not None:  # A sink only adds to the softmax's denominator, which scales the output down.
        share_of_real_keys = (auxiliary.lse - scoring.sinks[:, None]).sigmoid()
        output = output * share_of_real_keys[..., None].to(output.dtype)
    return output[0, :, :token_count].transpose(0, 1)


def _block_mask(tree: Pack, window: int | None, key_count: int) -> Any:
    """Returns FlexAttention's mask for the tree. A query that is only padding sees just the first key."""
    from torch.nn.attention.flex_attention import create_block_mask

    query_starts, key_starts = tree.cumulative_lengths
    branch_of_token = torch.repeat_interleave(query_starts.diff(), output_size=len(tree.position_ids))
    own_keys = key_starts[branch_of_token] + tree.position_ids  # Where each token is among the gathered keys.
    most_keys_seen = window or key_count
    first_keys = _padded(own_keys - tree.position_ids.clamp(max=most_keys_seen - 1))
    last_keys = _padded(own_keys)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_keys[query] <= key) & (key <= last_keys[query])

    create_mask = _compiled_on(own_keys.device, create_block_mask)
    # The two Nones say that the mask is the same for every row of the batch and for every head.
    return create_mask(is_seen, None, None, len(last_keys), key_count, own_keys.device)


def _padded(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy of a [tokens, ...] tensor, with rows of zeros added up to `MIN_FLEX_TOKENS`.

    Without the copy, torch would compile FlexAttention anew for each layout of strides. Without the padding, it would
    take another kernel for a short pack.
    """
    missing_rows = max(MIN_FLEX_TOKENS - len(tensor), 0)
    padding = tensor.new_zeros(missing_rows, *tensor.shape[1:])
    return torch.cat([tensor, padding]).contiguous()


def _flex_tiles(query: Tensor) -> dict[str, Any]:
    """Returns FlexAttention's options for smaller tiles, where torch's own would overfill the GPU's shared memory."""
    head_dim = query.shape[-1]
    if not query.is_cuda or head_dim <= SMALL_HEAD_DIM:
        return {}
    gpu: Any = torch.cuda.get_device_properties(query.device)
    if gpu.shared_memory_per_block_optin >= A100_SHARED_BYTES and head_dim <= LARGE_HEAD_DIM:
        return {}
    tile_side = 32 if head_dim <= LARGE_HEAD_DIM else 16
    return {
        "fwd_BLOCK_M": tile_side,
        "fwd_BLOCK_N": tile_side,
        "fwd_num_stages": 2,
        "bwd_BLOCK_M1": tile_side,
        "bwd_BLOCK_N1": tile_side,
        "bwd_BLOCK_M2": tile_side,
        "bwd_BLOCK_N2": tile_side,
        "bwd_num_stages": 1,
    }


@cache
def _compiled_on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function`, compiled if the device is a GPU. A CPU runs FlexAttention only to test the arithmetic."""
    if device.type == "cuda":
        return compile_for_any_size(function)
    return function


@cache  # The compiler would take each new function object for new code.
def _soft_cap(softcap: float) -> Callable[..., Tensor]:
    """Returns FlexAttention's `score_mod` that squashes each score to between minus and plus `softcap`."""
    return lambda score, *indices: softcap * (score / softcap).tanh()


def trial_examples() -> list[Example]:
    """Returns five examples that pack into a small tree with every kind of branch, on which fast paths are checked."""
    prompt = list(range(3, 43))  # The ids are arbitrary. What matters is which of them the sequences share.
    short = [*prompt, *range(100, 109)]
    medium = [*prompt, *range(200, 218)]
    long = [*prompt, *range(300, 327)]
    forking_within_a_reply = [*long[: len(prompt) + 1], 7, 8, 9]
    with_another_prompt = [*range(50, 91), 5]
    sequences = [short, medium, long, forking_within_a_reply, with_another_prompt]
    return [Example(np.array(ids), prompt_length=len(prompt)) for ids in sequences]


def kernel_fault(kernel: Kernel, layer: AttentionLayer, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns how `kernel` differs from explicit softmax attention in output or gradients, or None if they agree.

    The check uses random inputs on a small tree, with the heads and the features that `layer` has.
    """
    tree = pack_examples(trial_examples()).to(device)
    generator = torch.Generator().manual_seed(0)

    def random_heads(head_count: int) -> Tensor:
        values = torch.randn(1, head_count, len(tree.input_ids), layer.head_dim, generator=generator)
        return values.to(device, dtype).requires_grad_()

    output_grad = random_heads(layer.heads)
    query = random_heads(layer.heads)
    key = random_heads(layer.key_heads)
    value = random_heads(layer.key_heads)
    inputs = [query, key, value]
    options: dict[str, Any] = {
        "sliding_window": TRIAL_WINDOW if layer.window else None,
        "softcap": TRIAL_SOFTCAP if layer.softcap else None,
    }
    if layer.has_sinks:
        sinks = torch.linspace(1, 4, layer.heads).to(device, dtype).requires_grad_()
        options["s_aux"] = sinks  # This is transformers' name for them.
        inputs.append(sinks)

    def output_and_gradients(candidate: Kernel) -> list[Tensor]:
        output, _ = tree_attention(None, query, key, value, None, tree=tree, kernel=candidate, **options)
        return [output, *torch.autograd.grad(output, inputs, output_grad.transpose(1, 2))]

    explicit_kernel = partial(per_branch_attention, attend=explicit_attention)
    try:
        return describe_mismatch(output_and_gradients(kernel), output_and_gradients(explicit_kernel))
    except Exception as error:  # A machine without a compiler fails in many ways.
        return first_line(error)


def describe_mismatch(fast: list[Tensor], naive: list[Tensor]) -> str | None:
    """Returns how far the worst of the `fast` tensors is from its `naive` twin, or None if rounding explains it."""
    relative_errors = []
    for actual, expected in zip(fast, naive, strict=True):
        exact = expected.float()
        relative_errors.append((actual.float() - exact).norm() / exact.norm())
    worst_error = torch.stack(relative_errors).max().item()
    if worst_error <= MAX_RELATIVE_ERROR:  # This is false for NaN too.
        return None
    return f"it is off by {worst_error:.0%}"


# A compiled layer calls this function uncompiled. If it were traced, each shape of tree would be compiled anew.
AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(tree_attention))

"""Runs feed-forward blocks a tile of tokens at a time, and again in the backward pass. Only their inputs are kept."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raylrl.models.architecture import is_within

MAX_TILE_TOKENS = 1024


def tile_tokens(micro_batch_tokens: int) -> int:
    return min(MAX_TILE_TOKENS, -(-micro_batch_tokens // 2))


def tile(model: Any, blocks: tuple[str, ...], tokens: int) -> None:
    """DeepSpeed's TiledMLP needs as many tiles on every rank, which packs of different lengths do not have."""
    for name, module in model.named_modules():
        if name in blocks:
            module.forward = partial(_tiled, module, tokens)
        elif type(module).__name__.endswith("Norm") and not is_within(name, blocks):
            # A norm costs next to nothing to compute again, and would keep an fp32 copy of its input.
            module.forward = partial(checkpoint, type(module).forward, module, use_reentrant=False)


def _tiled(block: Any, tokens: int, hidden: Tensor, *others: Any, **options: Any) -> Any:
    """hidden: [1, tokens, width]."""
    whole = partial(type(block).forward, block)
    if others or options:  # Those would be for all tokens too, in a form that only the model knows.
        return checkpoint(whole, hidden, *others, use_reentrant=False, **options)
    tiles = [checkpoint(whole, it, use_reentrant=False) for it in hidden.split(tokens, dim=-2)]
    if isinstance(tiles[0], Tensor):
        return torch.cat(tiles, dim=-2)
    return tuple(torch.cat(it, dim=-2) for it in zip(*tiles, strict=True))  # Some mixtures add their routers' scores.

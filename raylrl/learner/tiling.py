"""Saves memory by running each feed-forward block on one *tile*, a run of tokens, at a time.

Only a block's input is kept for the backward pass, which computes each tile again. DeepSpeed's own TiledMLP is not
used, as it needs the same number of tiles in every process, and micro-batches of different lengths do not have that.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raylrl.models.architecture import is_within_modules

MAX_TILE_TOKENS = 1024


def tile_tokens(micro_batch_tokens: int) -> int:
    """Returns the number of tokens in a tile. A full micro-batch has at least two tiles."""
    return min(MAX_TILE_TOKENS, math.ceil(micro_batch_tokens / 2))


def tile_feed_forwards(model: Any, blocks: tuple[str, ...], tokens: int) -> None:
    """Makes each feed-forward block that `blocks` names run in tiles of `tokens` tokens.

    It also turns on gradient checkpointing for each norm that lies outside those blocks.
    """
    for name, module in model.named_modules():
        if name in blocks:
            module.forward = partial(_forward_in_tiles, module, tokens)
        elif type(module).__name__.endswith("Norm") and not is_within_modules(name, blocks):
            # A norm costs next to nothing to compute again, and would otherwise keep an fp32 copy of its input.
            module.forward = partial(checkpoint, type(module).forward, module, use_reentrant=False)


def _forward_in_tiles(block: Any, tokens_per_tile: int, hidden: Tensor, *others: Any, **options: Any) -> Any:
    """Returns what the block's own `forward` would return for `hidden`, which is [1, tokens, width]."""
    own_forward = partial(type(block).forward, block)
    if others or options:  # Only the model knows how to cut further arguments into tiles, so the block runs whole.
        return checkpoint(own_forward, hidden, *others, use_reentrant=False, **options)

    input_tiles = hidden.split(tokens_per_tile, dim=-2)
    output_tiles = [checkpoint(own_forward, input_tile, use_reentrant=False) for input_tile in input_tiles]
    if isinstance(output_tiles[0], Tensor):
        return torch.cat(output_tiles, dim=-2)
    # Some mixture-of-experts blocks return a tuple, with their router's scores. Each of its parts is joined by itself.
    tiles_by_part = zip(*output_tiles, strict=True)
    return tuple(torch.cat(part_tiles, dim=-2) for part_tiles in tiles_by_part)

"""Tensors into flat buckets and out again, and the checksums that show that they arrived."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from raylrl.sync.layout import WeightLayout

CHUNK = 2**20


def flatten(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    flat = torch.empty(sum(it.numel() for it in tensors), dtype=getattr(torch, dtype), device=tensors[0].device)
    for piece, tensor in zip(flat.split([it.numel() for it in tensors]), tensors, strict=True):
        piece.copy_(tensor.flatten())
    return flat


def unflatten(layout: WeightLayout, flats: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`flats` may hold the layout's dtype, or its bytes."""
    for bucket, flat in zip(layout.buckets, flats, strict=True):
        pieces = flat.view(getattr(torch, layout.dtype)).split([math.prod(shape) for _, shape in bucket])
        for (name, shape), piece in zip(bucket, pieces, strict=True):
            yield name, piece.view(tuple(shape))


def checksum(tensor: Tensor) -> int:
    """A weighted sum of its bits, the same on any device. In a plain sum, two changes could cancel.

    Log-probs cannot stand in for this: in bf16, rounding hides a small update.
    """
    multipliers = _multipliers(tensor.device)
    chunks = tensor.detach().reshape(-1).view(torch.int16).split(CHUNK)
    return hash(tuple(torch.stack([(it * multipliers[: len(it)]).sum() for it in chunks]).tolist()))


@cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**31 - 1, (CHUNK,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return (drawn | 1).to(device)

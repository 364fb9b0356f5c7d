"""Tensors into a manifest's flat buckets, and out again."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from raylrl.sync.manifest import Manifest


def flatten(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    flat = torch.empty(sum(it.numel() for it in tensors), dtype=getattr(torch, dtype), device=tensors[0].device)
    for piece, tensor in zip(flat.split([it.numel() for it in tensors]), tensors, strict=True):
        piece.copy_(tensor.flatten())
    return flat


def unflatten(manifest: Manifest, flats: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`flats` may hold the manifest's dtype, or its bytes."""
    for bucket, flat in zip(manifest.buckets, flats, strict=True):
        pieces = flat.view(getattr(torch, manifest.dtype)).split([math.prod(shape) for _, shape in bucket])
        for (name, shape), piece in zip(bucket, pieces, strict=True):
            yield name, piece.view(tuple(shape))

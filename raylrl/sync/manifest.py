"""Which tensors travel, and in which buckets. Sender and receivers follow one manifest, so only numbers are sent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raylrl.errors import SyncError

Bucket = Sequence[tuple[str, Sequence[int]]]
MAX_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Manifest:
    dtype: str
    buckets: list[Bucket]

    @staticmethod
    def of(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, bucket_bytes: int) -> Manifest:
        """A tensor larger than `bucket_bytes` gets a bucket to itself."""
        buckets: list[list[tuple[str, Sequence[int]]]] = []
        filled = 0
        for name, shape in shapes.items():
            size = math.prod(shape) * dtype.itemsize
            if not buckets or filled + size > bucket_bytes:
                buckets.append([])
                filled = 0
            buckets[-1].append((name, tuple(shape)))
            filled += size
        return Manifest(str(dtype).removeprefix("torch."), list(buckets))

    def check_covers(self, expected: Mapping[str, Sequence[int]]) -> None:
        """Raises unless this holds exactly the tensors that a receiver expects."""
        sent = {name: tuple(shape) for bucket in self.buckets for name, shape in bucket}
        faults = {
            "lacks": [name for name in expected if name not in sent],
            "has the unknown": [name for name in sent if name not in expected],
            "has another shape for": [
                name for name in sent if name in expected and sent[name] != tuple(expected[name])
            ],
        }
        for fault, names in faults.items():
            if names:
                more = f" and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else ""
                raise SyncError(f"the update {fault} {', '.join(names[:MAX_NAMES_SHOWN])}{more}")

    def unflatten(self, flats: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        for bucket, flat in zip(self.buckets, flats, strict=True):
            pieces = flat.view(getattr(torch, self.dtype)).split([math.prod(shape) for _, shape in bucket])
            for (name, shape), piece in zip(bucket, pieces, strict=True):
                yield name, piece.view(*shape)


def flatten(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    flat = torch.empty(sum(it.numel() for it in tensors), dtype=getattr(torch, dtype), device=tensors[0].device)
    for piece, tensor in zip(flat.split([it.numel() for it in tensors]), tensors, strict=True):
        piece.copy_(tensor.flatten())
    return flat

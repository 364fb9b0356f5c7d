"""Packs tensors into the flat buckets that a weight sync sends, unpacks them, and gives checksums to compare.

A *bucket* is several tensors laid end to end in one flat tensor. A `WeightLayout` gives the buckets' dtype, and the
name and shape of each tensor in each bucket.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from raylrl.sync.layout import WeightLayout, elements_per_tensor

CHUNK = 2**20  # A checksum works on this many 16-bit words at a time, which bounds its memory.
MAX_INT32 = 2**31 - 1


def pack_bucket(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    """Returns one bucket, [total elements], that holds the tensors end to end in the torch dtype of that name."""
    sizes = [tensor.numel() for tensor in tensors]
    bucket = torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=tensors[0].device)
    for piece, tensor in zip(bucket.split(sizes), tensors, strict=True):
        piece.copy_(tensor.flatten())
    return bucket


def unpack_buckets(layout: WeightLayout, buckets: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor's name, and a view of it in its bucket. A bucket may hold the layout's dtype, or raw bytes."""
    dtype = getattr(torch, layout.dtype)
    for shapes, bucket in zip(layout.shapes_by_bucket, buckets, strict=True):
        pieces = bucket.view(dtype).split(elements_per_tensor(shapes))
        for (name, shape), piece in zip(shapes, pieces, strict=True):
            yield name, piece.view(tuple(shape))


def checksum(tensor: Tensor) -> int:
    """Returns a hash of the tensor's bits, which is the same on any device.

    Each 16-bit word is multiplied by a fixed random number before the words are summed, since in a plain sum two
    changes could cancel. Comparing log-probs cannot replace a checksum: in bf16, rounding hides a small update.
    """
    multipliers = _multipliers(tensor.device)
    words = tensor.detach().reshape(-1).view(torch.int16)
    chunk_sums = [(chunk * multipliers[: len(chunk)]).sum() for chunk in words.split(CHUNK)]
    return hash(tuple(torch.stack(chunk_sums).tolist()))


@cache
def _multipliers(device: torch.device) -> Tensor:
    """Returns [CHUNK] random integers, which are the same in every process.

    They are odd, because an even multiplier would shift a word's highest bit out when the product overflows.
    """
    generator = torch.Generator().manual_seed(0)
    random_integers = torch.randint(MAX_INT32, (CHUNK,), generator=generator, dtype=torch.int32)
    return (random_integers | 1).to(device)

"""Which tensors travel, and in which buckets. Sender and receivers follow one layout, so only numbers are sent."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raylrl.errors import SyncError

if TYPE_CHECKING:  # A layout passes through the mailbox, which is spared the cost of importing torch.
    import torch

BucketShapes = Sequence[tuple[str, Sequence[int]]]
Checksums = dict[str, int]
MAX_NAMES_SHOWN = 5
# The mean gap to the learner's log-probs that rounding cannot explain. Typical gaps are 1e-5 and 0.04.
MAX_MEAN_GAP = {"float32": 1e-3, "bfloat16": 0.2}
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class WeightProbe:
    """What the learner says of its weights, for an engine to verify its own against."""

    ids: list[int]
    logprobs: list[float]
    """Of each token of `ids` after the first."""
    checksums: Checksums
    initial_checksums: Checksums
    """The checksums of the model's files, which a new engine has loaded."""


@dataclass(frozen=True)
class WeightLayout:
    dtype: str
    buckets: list[BucketShapes]

    @property
    def elements(self) -> list[int]:
        """In each bucket."""
        return [sum(math.prod(shape) for _, shape in bucket) for bucket in self.buckets]

    @property
    def bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype] * sum(self.elements)

    @staticmethod
    def of(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, bucket_bytes: int) -> WeightLayout:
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
        return WeightLayout(str(dtype).removeprefix("torch."), list(buckets))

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
                raise SyncError(f"the update {fault} {some_of(names)}")


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else ""
    return f"{', '.join(names[:MAX_NAMES_SHOWN])}{more}"

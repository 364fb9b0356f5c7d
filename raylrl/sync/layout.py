"""Which tensors a weight sync sends, and what an engine checks them against.

Tensors travel in buckets: several tensors are laid end to end in one flat tensor. The learner and its engines follow
the same layout, so only the tensors' values need to be sent. This file does not import torch, because a layout passes
through a process that does without torch: the actor that relays the driver's commands to the learner.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raylrl.errors import SyncError

if TYPE_CHECKING:
    import torch

BucketShapes = Sequence[tuple[str, Sequence[int]]]
"""The name and the shape of each tensor in one bucket, in order."""
Checksums = dict[str, int]
"""The `raylrl.sync.tensors.checksum` of each tensor, by the tensor's name."""

MAX_NAMES_SHOWN = 5
# By dtype, the largest mean gap between an engine's log-probs and the learner's that rounding can explain.
# Typical gaps are 1e-5 in float32 and 0.04 in bfloat16.
MAX_LOGPROB_GAP_BY_DTYPE = {"float32": 1e-3, "bfloat16": 0.2}
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class WeightProbe:
    """What the learner reports about its weights, for an engine to verify its own against."""

    ids: list[int]
    """The tokens of a fixed text."""
    logprobs: list[float]
    """The learner's log-prob of each token of `ids` after the first."""
    checksums: Checksums
    """The checksums of the learner's trained tensors."""
    initial_checksums: Checksums
    """The checksums that those tensors have in the model's files, which a new engine has loaded."""


@dataclass(frozen=True)
class WeightLayout:
    """The names and shapes of the tensors that a sync sends, bucket by bucket."""

    dtype: str
    """The name of the torch dtype in which every tensor is sent, such as "bfloat16"."""
    shapes_by_bucket: list[BucketShapes]

    @property
    def elements_per_bucket(self) -> list[int]:
        """The number of elements in each bucket."""
        return [sum(elements_per_tensor(bucket)) for bucket in self.shapes_by_bucket]

    @property
    def total_bytes(self) -> int:
        """The size of all buckets together."""
        return ELEMENT_BYTES[self.dtype] * sum(self.elements_per_bucket)

    @staticmethod
    def from_shapes(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, bucket_bytes: int) -> WeightLayout:
        """Returns a layout that puts the tensors, in their order, into buckets of at most `bucket_bytes`.

        A tensor is never split, so one that is larger than `bucket_bytes` gets a bucket to itself.
        """
        buckets: list[list[tuple[str, Sequence[int]]]] = []
        bytes_in_last_bucket = 0
        for name, shape in shapes.items():
            tensor_bytes = math.prod(shape) * dtype.itemsize
            if not buckets or bytes_in_last_bucket + tensor_bytes > bucket_bytes:
                buckets.append([])
                bytes_in_last_bucket = 0
            buckets[-1].append((name, tuple(shape)))
            bytes_in_last_bucket += tensor_bytes
        return WeightLayout(str(dtype).removeprefix("torch."), list(buckets))

    def check_matches(self, expected: Mapping[str, Sequence[int]]) -> None:
        """Raises `SyncError` unless this layout holds exactly the `expected` tensors, each with its shape."""
        sent_shapes = {}
        for bucket in self.shapes_by_bucket:
            for name, shape in bucket:
                sent_shapes[name] = tuple(shape)

        missing = [name for name in expected if name not in sent_shapes]
        if missing:
            raise SyncError(f"the update lacks {list_first_few(missing)}")
        unknown = [name for name in sent_shapes if name not in expected]
        if unknown:
            raise SyncError(f"the update has the unknown {list_first_few(unknown)}")
        misshapen = [name for name, shape in sent_shapes.items() if shape != tuple(expected[name])]
        if misshapen:
            raise SyncError(f"the update has another shape for {list_first_few(misshapen)}")


def elements_per_tensor(bucket: BucketShapes) -> list[int]:
    """Returns the number of elements in each tensor of the bucket."""
    return [math.prod(shape) for _, shape in bucket]


def list_first_few(names: Sequence[str]) -> str:
    """Returns the first few names for a message, as in "a, b, c, d, e and 3 more"."""
    shown = ", ".join(names[:MAX_NAMES_SHOWN])
    hidden_count = len(names) - MAX_NAMES_SHOWN
    return f"{shown} and {hidden_count} more" if hidden_count > 0 else shown

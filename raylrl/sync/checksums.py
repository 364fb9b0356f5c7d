"""Tells whether an engine holds the learner's weights. In bf16, log-probs cannot: rounding hides a small update."""

from functools import cache

import torch
from torch import Tensor

CHUNK = 2**20


def checksum(tensor: Tensor) -> int:
    """Of its bits, and the same on any device. A plain sum would let one weight's step up cancel another's down."""
    multipliers = _multipliers(tensor.device)
    chunks = tensor.detach().reshape(-1).view(torch.int16).split(CHUNK)
    return hash(tuple(torch.stack([(it * multipliers[: len(it)]).sum() for it in chunks]).tolist()))


@cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**31 - 1, (CHUNK,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return (drawn | 1).to(device)

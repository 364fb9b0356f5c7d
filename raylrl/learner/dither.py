"""Lets small updates reach bf16 weights from the first step.

Master weights that were loaded from bf16 lie exactly on its grid, so none rounds to another value until its updates add
up to half a step of that grid. At RL's learning rates that takes hundreds of steps. If each starts at a random place
among the fp32 values that round to it, an update of a hundredth of a step moves a hundredth of the weights by a whole
one, which is right on average.
"""

import torch
from torch import Tensor

HALF_STEP = 2**15  # bf16 is the upper half of an fp32's bits.
CHUNK = {"cpu": 2**16, "cuda": 2**24}


def dither_(values: Tensor, start: int, seed: int) -> None:
    """values: [count], the fp32 elements of a tensor from its element `start` on. Each still rounds as it did.

    An element's offset depends only on `seed` and its place, so not on how the tensor is sharded. Values that are off
    the grid already are left alone, and so are zeros, near which bf16's steps are small enough for any update.
    """
    size = CHUNK[values.device.type]
    chunks = values.view(torch.int32).split(size)
    if any((bits & (2 * HALF_STEP - 1)).any() for bits in chunks):
        return
    for number, bits in enumerate(chunks):
        places = torch.arange(len(bits), device=bits.device) + (start + number * size + seed % 2**32)
        offsets = _scrambled(places) % (2 * HALF_STEP - 1) - (HALF_STEP - 1)
        bits += offsets.int() * (bits.view(torch.float32) != 0)


def _scrambled(numbers: Tensor) -> Tensor:
    """A hash of each int64, to 32 bits."""
    for multiplier in (0x7FEB352D, 0x846CA68B):
        numbers = ((numbers ^ (numbers >> 16)) * multiplier) & (2**32 - 1)
    return numbers ^ (numbers >> 16)

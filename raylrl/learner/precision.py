"""The fp32 master weights behind a model that computes in bf16."""

import math
from typing import Any

import torch
from torch import Tensor

HALF_STEP = 2**15  # bf16 is the upper half of an fp32's bits.
CHUNK = {"cpu": 2**16, "cuda": 2**24}


class MasterWeights:
    """Gives `optimizer` fp32 copies of its tensors, which the model then holds in `dtype`. In fp32 they are one.

    This is mixed precision at ZeRO 0, as DeepSpeed gives it at the other stages. Autocast would leave embeddings and
    norms in fp32, so the learner would compute with other weights than its engines.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
        self._masters: dict[Tensor, Tensor] = {}
        self.max_norm = self.grad_norm = 0.0
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                self._masters[tensor] = tensor.data.float()
                tensor.data, tensor.grad_dtype = tensor.data.to(dtype), torch.float32
            group["params"] = [self._masters[it] for it in group["params"]]
        optimizer.register_step_pre_hook(self._take_gradients)
        optimizer.register_step_post_hook(self.copy_to_model)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._masters[tensor]

    def fill_in_gradients(self) -> None:
        """Call it before ranks sum gradients. DeepSpeed would fill in a missing one in bf16, which torch refuses."""
        for tensor in (it for it in self._masters if it.grad is None):
            tensor.grad = torch.zeros_like(self._masters[tensor])

    def copy_to_model(self, *hook_arguments: Any) -> None:
        for tensor, master in self._masters.items():
            tensor.data.copy_(master)
            master.grad = None

    def _take_gradients(self, *hook_arguments: Any) -> None:
        """Clips the gradients and gives them to the masters. AdamW gets none if they are not finite."""
        gradients = [it.grad for it in self._masters if it.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.grad_norm = norm.item()
        if not math.isfinite(self.grad_norm):
            return
        for tensor, master in self._masters.items():
            master.grad = tensor.grad
        if 0 < self.max_norm < self.grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), self.max_norm, norm, foreach=True)


def dither_(values: Tensor, start: int, seed: int) -> None:
    """Lets small updates reach bf16 weights from the first step. values: [count], in fp32, from element `start` on.

    Master weights that were loaded from bf16 lie exactly on its grid, so none rounds to another value until its updates
    add up to half a step of that grid. At RL's learning rates that takes hundreds of steps. So each moves to a random
    place among the fp32 values that round to it. An update of a hundredth of a step then moves a hundredth of the
    weights by a whole one, which is right on average.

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

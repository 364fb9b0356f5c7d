"""The fp32 *master weights* behind a model that computes in bf16.

The optimizer updates the master weights, and the model gets a rounded copy after each update. Small updates thus add
up, where bf16 alone would round each of them away.
"""

import math
from typing import Any

import torch
from torch import Tensor

# A bf16 value is the upper 16 bits of an fp32 value. So, read as integers, neighbouring bf16 values are this far apart.
BF16_SPACING = 2**16
MAX_OFFSET = BF16_SPACING // 2 - 1  # An fp32 value this near to a bf16 value still rounds to it.
ELEMENTS_PER_CHUNK = {"cpu": 2**16, "cuda": 2**24}
HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # These are for an integer hash that alternates xor-shifts and products.


class MasterWeights:
    """Gives `optimizer` fp32 copies of the model's trained tensors, and converts the model's tensors to `dtype`.

    If `dtype` is fp32, nothing is copied: the master weights share their memory with the model's tensors.

    This is mixed precision for ZeRO stage 0, as DeepSpeed provides it at the other stages. Autocast would not do: it
    leaves embeddings and norms in fp32, so the learner would compute with other weights than the engines that sample.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
        self._masters: dict[Tensor, Tensor] = {}  # The key is the model's tensor.
        self.max_norm = 0.0
        """The norm to which the gradient is clipped, or 0 for no clipping."""
        self.grad_norm = 0.0
        """The norm of the last update's gradient, before clipping."""
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                self._masters[tensor] = tensor.data.float()
                tensor.data = tensor.data.to(dtype)
                tensor.grad_dtype = torch.float32  # Gradients then add up in fp32 over the micro-batches.
            group["params"] = [self._masters[tensor] for tensor in group["params"]]
        optimizer.register_step_pre_hook(self._take_gradients)
        optimizer.register_step_post_hook(self.copy_to_model)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        """Returns the master weights of one of the model's tensors."""
        return self._masters[tensor]

    def fill_in_gradients(self) -> None:
        """Sets each missing gradient to zeros. Call this before the processes sum their gradients.

        DeepSpeed would fill in a missing gradient in bf16, which torch refuses for a tensor whose `grad_dtype` is fp32.
        """
        for tensor, master in self._masters.items():
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(master)

    def copy_to_model(self, *hook_arguments: Any) -> None:
        """Rounds the master weights into the model. This runs after each of the optimizer's steps."""
        for tensor, master in self._masters.items():
            tensor.data.copy_(master)
            master.grad = None

    def _take_gradients(self, *hook_arguments: Any) -> None:
        """Hands the model's gradients to the master weights, and clips them. This runs before each optimizer step.

        If the gradient is not finite, the master weights get none, and so the optimizer leaves them as they are.
        """
        gradients = [tensor.grad for tensor in self._masters if tensor.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.grad_norm = norm.item()
        if not math.isfinite(self.grad_norm):
            return
        for tensor, master in self._masters.items():
            master.grad = tensor.grad
        if 0 < self.max_norm < self.grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), self.max_norm, norm, foreach=True)


def dither_(values: Tensor, start: int, seed: int) -> None:
    """Moves master weights by tiny random offsets, in place, so that small updates reach the bf16 model from step one.

    `values` is a flat fp32 slice of one tensor, and `start` is the index in that tensor of the slice's first element.

    Master weights that were loaded from bf16 lie exactly on bf16's grid, so none rounds to another value until its
    updates add up to half the grid's spacing. At RL's learning rates, that takes hundreds of steps. So each weight is
    moved to a random place among the fp32 values that round to it. An update of a hundredth of the spacing then moves a
    hundredth of the weights to the next bf16 value, which is right on average.

    An element's offset depends only on `seed` and on its index, so it does not depend on how the tensor is sharded. If
    any value is off the grid already, no value is moved. Zeros are never moved, as the spacing near zero is tiny.
    """
    chunk_size = ELEMENTS_PER_CHUNK[values.device.type]
    chunks = values.view(torch.int32).split(chunk_size)
    for bits in chunks:
        is_off_grid = (bits & (BF16_SPACING - 1)).any()  # On the grid, the lower 16 bits are zero.
        if is_off_grid:
            return
    for chunk_number, bits in enumerate(chunks):
        first_index = start + chunk_number * chunk_size
        seeded_indices = torch.arange(len(bits), device=bits.device) + (first_index + seed % 2**32)
        offsets = _scrambled(seeded_indices) % (2 * MAX_OFFSET + 1) - MAX_OFFSET
        is_nonzero = bits.view(torch.float32) != 0
        bits += offsets.int() * is_nonzero


def _scrambled(numbers: Tensor) -> Tensor:
    """Returns a 32-bit hash of each int64 in `numbers`."""
    for multiplier in HASH_MULTIPLIERS:
        numbers = ((numbers ^ (numbers >> 16)) * multiplier) & (2**32 - 1)
    return numbers ^ (numbers >> 16)

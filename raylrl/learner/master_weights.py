"""Mixed precision at ZeRO 0, as DeepSpeed gives it at the other stages.

Autocast would leave embeddings and norms in fp32, so the learner would compute with other weights than its engines.
"""

import math
from typing import Any

import torch
from torch import Tensor


class MasterWeights:
    """Gives `optimizer` fp32 copies of its tensors, which the model then holds in `dtype`. In fp32 they are one."""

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
        """Before ranks sum them. DeepSpeed would fill in a missing one in its tensor's dtype, which torch refuses."""
        for tensor in (it for it in self._masters if it.grad is None):
            tensor.grad = torch.zeros_like(self._masters[tensor])

    def copy_to_model(self, *hook_arguments: Any) -> None:
        for tensor, master in self._masters.items():
            tensor.data.copy_(master)
            master.grad = None

    def _take_gradients(self, *hook_arguments: Any) -> None:
        """Clipped. If they are not finite, the masters get none, and AdamW passes over them."""
        gradients = [it.grad for it in self._masters if it.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.grad_norm = norm.item()
        if not math.isfinite(self.grad_norm):
            return
        for tensor, master in self._masters.items():
            master.grad = tensor.grad
        if 0 < self.max_norm < self.grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), self.max_norm, norm, foreach=True)

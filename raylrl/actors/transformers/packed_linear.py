"""Linear layers with their weights in oneDNN's own layout. Otherwise a CPU would lay them out for each token."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from raylrl.models.architecture import Architecture, is_within

TYPICAL_ROWS = 16


class PackedLinear(nn.Module):
    """For inference only."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias, self._dtype = linear.bias, dtype
        self.load(linear.weight.data)

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self._dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs.to(self._dtype), self.weight, bias, "none", [], "")


def pack_linears(model: Any) -> dict[str, PackedLinear]:
    """Replaces all but an adapter's, where this machine can. Returns them by the names that their weights travel by."""
    if not (model.device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()):
        return {}
    first_names, packed = {id(tensor): name for name, tensor in model.named_parameters()}, {}
    head, routers = list(model.get_output_embeddings().modules()), Architecture.of(model).routers
    for path in [path for path, it in model.named_modules() if type(it) is nn.Linear and ".lora_" not in path]:
        linear = model.get_submodule(path)
        dtype = torch.float32 if linear in head else linear.weight.dtype
        if is_within(path, routers):  # Some mixtures read their router's weight themselves.
            continue
        if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            packed[first_names[id(linear.weight)]] = replacement = PackedLinear(linear, dtype)
            model.set_submodule(path, replacement)
    return packed

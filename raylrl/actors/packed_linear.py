"""Linear layers with their weights in oneDNN's own layout. Otherwise a CPU would lay them out for each token."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 16


class PackedLinear(nn.Module):
    """For inference only."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias, self._dtype = linear.bias, linear.weight.dtype
        self.load(linear.weight.data)

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def pack_linears(model: Any) -> dict[str, PackedLinear]:
    """Replaces all but an adapter's, where this machine can. Returns them by the names that their weights travel by."""
    is_supported = (
        model.device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    )
    if not is_supported or (model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return {}
    first_names, packed = {id(tensor): name for name, tensor in model.named_parameters()}, {}
    for path in [path for path, it in model.named_modules() if type(it) is nn.Linear and ".lora_" not in path]:
        linear = model.get_submodule(path)
        packed[first_names[id(linear.weight)]] = replacement = PackedLinear(linear)
        model.set_submodule(path, replacement)
    return packed

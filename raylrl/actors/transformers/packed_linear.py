"""Linear layers that keep their weights in the layout of oneDNN, the library with which torch multiplies on x86 CPUs.

With an ordinary layer, oneDNN would rearrange the whole weight again for each token that is decoded. A weight that
is stored in that layout is called *packed*. torch offers the operations for this only as private ones, under oneDNN's
former name, mkldnn.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from raylrl.models.architecture import Architecture, is_within_modules

TYPICAL_ROWS = 16  # The batch size that oneDNN chooses the layout for.


class PackedLinear(nn.Module):
    """A replacement for an `nn.Linear`, for inference only. It computes in `dtype`."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias = linear.bias
        self._dtype = dtype
        self.set_packed_weight(linear.weight.data)

    def set_packed_weight(self, weight: Tensor) -> None:
        """Replaces the weight with a rearranged copy of `weight`, [outputs, inputs]."""
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns [..., outputs] for inputs of [..., inputs]."""
        bias = None if self.bias is None else self.bias.to(self._dtype)
        # The last three arguments would describe an activation to fuse with the product.
        return torch.ops.mkldnn._linear_pointwise(inputs.to(self._dtype), self.weight, bias, "none", [], "")


def pack_linears(model: Any) -> dict[str, PackedLinear]:
    """Replaces the model's linear layers with `PackedLinear`s, where this machine can, but not a LoRA adapter's.

    Returns the new layers, each by its weight's name in `named_parameters`, which is also the name under which the
    trainer sends new values. For a tied head, that is the embedding's name.
    """
    has_onednn = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if model.device.type != "cpu" or not has_onednn:
        return {}
    name_by_tensor_id = {id(tensor): name for name, tensor in model.named_parameters()}
    head_modules = list(model.get_output_embeddings().modules())
    router_paths = Architecture.of(model).router_modules
    # Only the paths are listed, so that each old layer's weight is freed as soon as the layer is replaced.
    paths = [path for path, module in model.named_modules() if type(module) is nn.Linear and ".lora_" not in path]

    packed = {}
    for path in paths:
        # Some mixtures of experts read their router's weight, and need it unpacked.
        if is_within_modules(path, router_paths):
            continue
        linear = model.get_submodule(path)
        # The output head is computed in fp32, as it is in training.
        dtype = torch.float32 if linear in head_modules else linear.weight.dtype
        if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            replacement = PackedLinear(linear, dtype)
            packed[name_by_tensor_id[id(linear.weight)]] = replacement
            model.set_submodule(path, replacement)
    return packed

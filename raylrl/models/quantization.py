"""A frozen model in 4 bits: symmetric integers, with a scale for each 32 weights of a row.

vLLM has fused kernels for this format, so the engines and the learner hold the very same base. vLLM reads it from files
in compressed-tensors' layout. transformers holds it as a parametrization, which also serves fused experts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raylrl.models.architecture import Architecture, is_within

GROUP, OFFSET = 32, 8
BITS = 4 + 16 / GROUP  # For each weight, with its share of a scale.
TILE = 64  # vLLM's kernels take only matrices whose sides are multiples of this.
VLLM_SCHEME = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight: [..., columns]; returns bytes, [..., columns / 2] with the low half first, and the scales."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / (OFFSET - 0.5)).clamp(min=2**-100).bfloat16()
    levels = ((groups / scales).round_().clamp_(-OFFSET, OFFSET - 1) + OFFSET).flatten(-2).byte()
    return levels[..., ::2] | levels[..., 1::2] << 4, scales[..., 0]


class Dequantize(nn.Module):
    scales: Tensor

    def __init__(self, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scales", scales.to(dtype))

    def forward(self, packed: Tensor) -> Tensor:
        levels = torch.stack([packed & 15, packed >> 4], dim=-1).view(*self.scales.shape, GROUP)
        return levels.to(self.scales.dtype).sub_(OFFSET).mul_(self.scales[..., None]).flatten(-2)


def quantizable(model: Any) -> list[str]:
    """The weights of the decoder's linear layers and experts. Embeddings, the head, routers and adapters stay whole."""
    architecture, head = Architecture.of(model), model.get_output_embeddings()
    left_whole = architecture.routers + architecture.towers
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module not in head.modules() and ".lora_" not in path and not is_within(path, left_whole)
        for name, tensor in module.named_parameters(recurse=False)
        if (tensor.ndim == 2 and isinstance(module, nn.Linear))
        or (tensor.ndim == 3 and is_within(path, architecture.experts))
        if not (tensor.shape[-1] % TILE or tensor.shape[-2] % TILE)
    ]


@torch.no_grad()
def quantize_in_place(model: Any, device: torch.device | str) -> None:
    """Each weight goes to `device` alone, so that never holds the whole model unquantised. Add adapters first."""
    for path, _, name in (it.rpartition(".") for it in quantizable(model)):
        module = model.get_submodule(path)
        weight = getattr(module, name)
        packed, scales = quantize(weight.to(device))
        setattr(module, name, nn.Parameter(packed, requires_grad=False))
        parametrize.register_parametrization(module, name, Dequantize(scales, weight.dtype), unsafe=True)

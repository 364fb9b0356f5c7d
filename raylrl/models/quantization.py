"""Holds a frozen model's weights in 4 bits, as symmetric integers with one scale for each group of 32 weights in a row.

vLLM has fused kernels for this format, so the engines and the learner hold the very same base model. vLLM reads it from
files in the layout of the compressed-tensors library. A transformers model holds it as a torch parametrization, which
dequantises a weight whenever it is used, and which also works for a layer's experts when they are fused in one tensor.

A *level* is the 4-bit integer that stands for one weight. The weight is about its level times its group's scale.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raylrl.models.architecture import Architecture, is_within_modules

GROUP_SIZE = 32
LEVEL_BITS = 4
SCALE_BITS = 16
INT4_BITS_PER_WEIGHT = LEVEL_BITS + SCALE_BITS / GROUP_SIZE  # This includes the weight's share of a scale.
LEVEL_OFFSET = 8  # A level from -8 to 7 is stored as a number from 0 to 15.
LOW_HALF_OF_BYTE = 0x0F
MIN_SCALE = 2**-100  # A group of zeros would otherwise be divided by zero.
VLLM_TILE = 64  # vLLM's kernels take only matrices whose sides are multiples of this.
VLLM_SCHEME = {"num_bits": LEVEL_BITS, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight's levels, packed two to a byte with the first in the low half, and its scales in bf16.

    weight: [..., columns]; the packed levels: [..., columns / 2]; the scales: [..., columns / GROUP_SIZE].
    """
    groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
    largest_magnitudes = groups.abs().amax(-1, keepdim=True)
    # The 16 levels span 15 steps, so each half of the range from -largest to +largest gets 7.5 steps.
    scales = (largest_magnitudes / (LEVEL_OFFSET - 0.5)).clamp(min=MIN_SCALE).bfloat16()
    signed_levels = (groups / scales).round_().clamp_(-LEVEL_OFFSET, LEVEL_OFFSET - 1)
    levels = (signed_levels + LEVEL_OFFSET).flatten(-2).byte()
    packed = levels[..., ::2] | (levels[..., 1::2] << LEVEL_BITS)
    return packed, scales[..., 0]


class Dequantize(nn.Module):
    """The parametrization that turns the packed levels of `quantize` back into a weight of the given dtype."""

    scales: Tensor

    def __init__(self, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scales", scales.to(dtype))

    def forward(self, packed: Tensor) -> Tensor:
        levels = torch.stack([packed & LOW_HALF_OF_BYTE, packed >> LEVEL_BITS], dim=-1)
        groups = levels.view(*self.scales.shape, GROUP_SIZE).to(self.scales.dtype)
        return groups.sub_(LEVEL_OFFSET).mul_(self.scales[..., None]).flatten(-2)


def quantizable_weight_names(model: Any) -> list[str]:
    """Returns the names of the weights to quantise, which are those of the decoder's linear layers and experts.

    Embeddings, the head, routers, adapters, and the modules for pictures or sound stay unquantised.
    """
    architecture = Architecture.of(model)
    head_modules = set(model.get_output_embeddings().modules())
    unquantized_modules = architecture.router_modules + architecture.vision_and_audio_modules
    names = []
    for module_name, module in model.named_modules():
        if module in head_modules or ".lora_" in module_name or is_within_modules(module_name, unquantized_modules):
            continue
        for parameter_name, parameter in module.named_parameters(recurse=False):
            is_linear_weight = parameter.ndim == 2 and isinstance(module, nn.Linear)
            is_fused_experts = parameter.ndim == 3 and is_within_modules(module_name, architecture.expert_modules)
            if (is_linear_weight or is_fused_experts) and _fits_vllm_tiles(parameter):
                names.append(f"{module_name}.{parameter_name}")
    return names


def _fits_vllm_tiles(weight: Tensor) -> bool:
    rows, columns = weight.shape[-2:]
    return rows % VLLM_TILE == 0 and columns % VLLM_TILE == 0


@torch.no_grad()
def quantize_in_place(model: Any, device: torch.device | str) -> None:
    """Replaces each quantizable weight with its 4-bit form on `device`. Any adapters must have been added already.

    The weights go to the device one at a time, so the device never holds the whole model unquantised.
    """
    for full_name in quantizable_weight_names(model):
        module_name, _, parameter_name = full_name.rpartition(".")
        module = model.get_submodule(module_name)
        weight = getattr(module, parameter_name)
        packed, scales = quantize(weight.to(device))
        setattr(module, parameter_name, nn.Parameter(packed, requires_grad=False))
        # Without `unsafe`, torch refuses a parametrization that changes the tensor's shape and dtype.
        parametrize.register_parametrization(module, parameter_name, Dequantize(scales, weight.dtype), unsafe=True)

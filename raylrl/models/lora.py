"""Adds LoRA adapters to a transformers model with peft, and chooses the layers that get them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers.pytorch_utils import Conv1D

from raylrl.errors import UsageError, first_line
from raylrl.models.architecture import Architecture, is_within_modules

if TYPE_CHECKING:  # The settings need pydantic, and the learner's benchmark imports this file without it.
    from raylrl.config.trained_model import Lora


def add_lora(model: Any, lora: Lora, *, adapts_routers: bool = False) -> Any:
    """Adds adapters to the model in place, and freezes all else. Returns the peft config to save with the adapters.

    peft takes a target either by its full name, such as "model.layers.0.mlp.up_proj", or by a short name, such as
    "up_proj". A short name would also match a mixture of experts' routers and experts, or the layers of a vision
    tower. So full names are used where the model has any of those modules.

    Unless `lora.targets` says otherwise, every linear layer but the head gets an adapter, except for the routers and
    the projections that vLLM folds. With `adapts_routers`, those get adapters too, and so do the routed experts.
    """
    import peft

    architecture = Architecture.of(model)
    layer_numbers = _adapted_layer_numbers(model, lora)
    linear_names = _linear_layer_names(model)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, task_type="CAUSAL_LM")

    # vLLM merges a *folded* projection into another weight on loading, so it could not apply an adapter there.
    has_layers_to_skip = (architecture.expert_modules or architecture.modules_folded_by_vllm) and not adapts_routers
    full_names = []
    if has_layers_to_skip and not lora.targets:
        skipped_modules = architecture.router_modules + architecture.modules_folded_by_vllm
        full_names = [name for name in linear_names if not is_within_modules(name, skipped_modules)]
        if layer_numbers:
            full_names = [name for name in full_names if _is_in_layers(name, layer_numbers)]
        config.target_modules = set(full_names)
    elif lora.targets:
        config.layers_to_transform = layer_numbers
        config.target_modules = set(lora.targets)
    elif layer_numbers:  # peft takes no choice of layers together with "all-linear".
        config.layers_to_transform = layer_numbers
        config.target_modules = {_short_name(name) for name in linear_names}
    else:
        config.target_modules = "all-linear"

    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UsageError(f"lora.targets does not fit this model: {first_line(error)}") from None

    # The config is now rewritten to name what was adapted, so that whoever loads the saved adapter adapts the same.
    if full_names or architecture.vision_and_audio_modules:
        # A full name includes its layer's number. But peft has moved any targets that are fused experts to
        # `target_parameters`, and those still need `layers_to_transform`.
        config.layers_to_transform = layer_numbers if config.target_parameters else None
        config.target_modules = _adapted_module_names(model)
    else:
        config.target_modules = sorted({_short_name(name) for name in config.target_modules})
    return config


def _adapted_layer_numbers(model: Any, lora: Lora) -> list[int] | None:
    """Returns the numbers of the model's last `lora.layers` layers, or None if all layers are to be adapted."""
    if not lora.layers:
        return None
    layer_count = model.config.get_text_config().num_hidden_layers
    return list(range(max(layer_count - lora.layers, 0), layer_count))


def _linear_layer_names(model: Any) -> list[str]:
    """Returns the full names of the linear layers, but not that of the head, which is a child of the model itself."""
    names = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and "." in name:  # GPT-2's linear layers are Conv1D.
            names.append(name)
    return names


def _adapted_module_names(model: Any) -> list[str]:
    """Returns the full names of the modules that have an adapter, but not of the fused experts that have one.

    peft adapts fused experts with a ParamWrapper, which targets a parameter and not a module.
    """
    from peft.tuners.lora import LoraLayer, ParamWrapper

    names = []
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            names.append(name)
    return names


def _is_in_layers(name: str, layer_numbers: list[int]) -> bool:
    return any(f".{number}." in name for number in layer_numbers)


def _short_name(full_name: str) -> str:
    return full_name.split(".")[-1]

"""Loads a language model with transformers, and names its tensors, the same way for engines and learners."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from raylrl.config.models import Lora
from raylrl.errors import UsageError, first_line

Shapes = dict[str, tuple[int, ...]]


def compute_dtype(setting: str, device: str) -> torch.dtype:
    """The dtype of the arithmetic. `auto` takes bf16 only where the hardware has instructions for it."""
    if setting != "auto":
        return getattr(torch, setting)
    if device == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32


def stored_dtype(folder: Path) -> torch.dtype | None:
    """As the model's config states it."""
    return AutoConfig.from_pretrained(folder).dtype


def load_model(
    folder: Path, dtype: torch.dtype, kind: Any = AutoModelForCausalLM, changes: dict[str, Any] | None = None
) -> Any:
    """The model without dropout, which would make the learner's log-probs differ from the sampler's."""
    config = AutoConfig.from_pretrained(folder, **changes or {})
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith(("pdrop", "layerdrop"))) and isinstance(value, float):
            setattr(config, key, 0.0)
    model = kind.from_pretrained(folder, config=config, dtype=dtype, ignore_mismatched_sizes=bool(changes))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def empty_model(folder: Path) -> Any:
    """The model's structure, with no memory behind its tensors."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def add_lora(model: Any, lora: Lora) -> Any:
    """Adds adapters in place and freezes the rest. Returns their PEFT config."""
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        target_modules=lora.targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    if lora.layers:
        depth = model.config.get_text_config().num_hidden_layers
        config.layers_to_transform = list(range(max(depth - lora.layers, 0), depth))
        config.target_modules = lora.targets or _linear_names(model)  # peft takes no layers beside "all-linear".
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UsageError(f"lora.targets does not fit this model: {first_line(error)}") from None
    config.target_modules = sorted({name.rpartition(".")[2] for name in config.target_modules})
    return config


def _linear_names(model: Any) -> set[str]:
    linear = (name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear | Conv1D))
    return {name.rpartition(".")[2] for name in linear if "." in name}


def trained_tensors(model: Any) -> dict[str, torch.nn.Parameter]:
    """What training changes, under the names of a saved model or adapter. A tied tensor stands once."""
    return {_saved_name(name): tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def trained_shapes(model: Any) -> Shapes:
    # Under ZeRO-3 a parameter is empty between uses, and keeps its shape aside.
    return {name: tuple(getattr(tensor, "ds_shape", tensor.shape)) for name, tensor in trained_tensors(model).items()}


def tied_names(model: Any) -> dict[str, str]:
    """For each further name of a tied tensor, the name under which it travels."""
    first = {tensor: name for name, tensor in model.named_parameters()}
    return {name: first[it] for name, it in model.named_parameters(remove_duplicate=False) if name != first[it]}


def _saved_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default', '')}" if ".lora_" in name else name

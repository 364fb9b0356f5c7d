"""Loads a language model with transformers, chooses which of its tensors are trained, and names those tensors.

Engines, which sample, and learners, which train, all use this file. So they hold the same model, and agree on the
tensors' names when a learner sends new weights to an engine.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from raylrl.errors import UsageError
from raylrl.models.architecture import Architecture, first_numeric_attribute
from raylrl.models.lora import add_lora

if TYPE_CHECKING:  # The settings need pydantic, and the learner's benchmark imports this file without it.
    from raylrl.config.models import ModelSettings

Shapes = dict[str, tuple[int, ...]]
"""The shape of each tensor, by the tensor's name."""

# This matches the names of the attributes that hold a rate of dropout, or the noise that a mixture of experts'
# router adds in training.
NOISE_ATTRIBUTE = re.compile(r"dropout|pdrop$|layerdrop$|jitter_noise$")


def compute_dtype(setting: str, device: str) -> torch.dtype:
    """Returns the dtype to compute in. The setting "auto" means bf16 where the hardware has instructions for it."""
    if setting != "auto":
        return getattr(torch, setting)
    if device == "cuda":
        has_fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_fast_bf16 = torch.cpu._is_avx512_bf16_supported()  # This asks whether the CPU has AVX-512 BF16.
    return torch.bfloat16 if has_fast_bf16 else torch.float32


def stored_dtype(folder: Path) -> torch.dtype | None:
    """Returns the dtype of the model's files, as its config states it."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).dtype


def auto_class(config: Any) -> Any:
    """Returns the transformers auto class that loads a model with this config.

    A model that was published as a vision-language model is loaded as one, even though only its text model is used.
    Loading the text model alone would give its tensors other names than they have in the files.
    """
    vision_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if vision_class is None:
        return AutoModelForCausalLM
    was_published_with_vision = vision_class.__name__ in (config.architectures or [])
    if was_published_with_vision or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_model(
    folder: Path,
    dtype: torch.dtype | str,
    model_class: Any = None,
    config_changes: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Returns the whole model in `folder`, without dropout. `options` are passed to `from_pretrained`.

    `config_changes` override values in the model's config. A tensor whose shape they alter is initialised anew.
    """
    config_changes = config_changes or {}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **config_changes)
    attention_soft_cap = first_numeric_attribute(config.get_text_config(), "attn_logit_softcapping")
    if attention_soft_cap:
        options["attn_implementation"] = "eager"  # SDPA would silently ignore the soft cap on the attention scores.
    if model_class is None:
        model_class = auto_class(config)
    model = model_class.from_pretrained(
        folder, config=config, dtype=dtype, ignore_mismatched_sizes=bool(config_changes), **options
    )
    return with_cpu_kernels(without_dropout(model))


def with_cpu_kernels(model: Any) -> Any:
    """Patches the model's code to use plain torch functions for tensors on a CPU, and returns the model.

    Some functions in transformers' modelling files are wrapped so that they call a package of GPU kernels, such as
    mamba-ssm, if it is installed. The wrapper does so even for tensors on a CPU. So in each Python file that defines
    one of the model's layers, every such function is replaced by one that looks at the device first.
    """
    python_module_names = {type(module).__module__ for module in model.modules()}
    for python_module_name in python_module_names:
        module_globals = vars(sys.modules[python_module_name])
        for name, value in list(module_globals.items()):
            # A wrapper has the name of the function that it wraps, but its code lies in transformers' hub_kernels.py.
            is_kernel_wrapper = inspect.isfunction(value) and value.__code__.co_filename.endswith("hub_kernels.py")
            if is_kernel_wrapper:
                module_globals[name] = _dispatch_by_device(value)
    return model


def _dispatch_by_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `kernel`, or the plain function that it wraps if the first argument is on a CPU."""
    plain_function = inspect.unwrap(kernel)

    @wraps(kernel)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        if arguments and torch.is_tensor(arguments[0]) and arguments[0].is_cpu:
            return plain_function(*args, **kwargs)
        return kernel(*args, **kwargs)

    return dispatch


def without_dropout(model: Any) -> Any:
    """Turns off the model's dropout and any noise in its expert routers, and returns the model.

    Either would make the learner's log-probs differ from those of the engine that sampled.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        _zero_noise_attributes(module)
        if "config" in vars(module):  # Some modules read their rate from their config in each forward pass.
            _zero_noise_attributes(module.config)
    return model


def _zero_noise_attributes(module_or_config: Any) -> None:
    """Sets to zero every float attribute whose name says that it is a rate of dropout or noise."""
    attributes = vars(module_or_config)
    for name, value in attributes.items():
        if type(value) is float and NOISE_ATTRIBUTE.search(name):
            attributes[name] = 0.0


def without_vision_and_audio(model: Any) -> Any:
    """Removes a multimodal model's vision and audio modules, and returns the model.

    Text never reaches those modules. When the trained model is saved, they are copied from the original files.
    """
    for name in Architecture.of(model).vision_and_audio_modules:
        model.set_submodule(name, torch.nn.Identity())
    return model


def meta_device_model(folder: Path, *, keep_vision_and_audio: bool = False) -> Any:
    """Returns the model on torch's meta device, where tensors have shapes but no values.

    Any vision and audio modules are removed, unless `keep_vision_and_audio` is set.
    """
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    return model if keep_vision_and_audio else without_vision_and_audio(model)


def set_trainable_parameters(model: Any, settings: ModelSettings) -> Any:
    """Changes the model in place, so that only the tensors that the settings train require gradients.

    With LoRA, this adds the adapters, freezes all else, and returns the peft config. Without LoRA, it returns None,
    and freezes only the routers of a mixture of experts, unless `train_routers` is set.
    """
    if settings.lora.rank:
        return add_lora(model, settings.lora, adapts_routers=settings.train_routers)
    if not settings.train_routers:
        for name in Architecture.of(model).router_modules:
            model.get_submodule(name).requires_grad_(False)
    return None


def ineffective_lora_targets(folder: Path, settings: ModelSettings) -> list[str]:
    """Returns the entries of `lora.targets` that add nothing to the adapter. peft silently ignores those."""

    def adapter_shapes(targets: list[str]) -> Shapes:
        model = meta_device_model(folder)
        lora = settings.lora.model_copy(update={"targets": targets})
        add_lora(model, lora, adapts_routers=settings.train_routers)
        return trained_shapes(model)

    all_targets = settings.lora.targets or []
    shapes_with_all_targets = adapter_shapes(all_targets)
    idle_targets = []
    for target in all_targets:
        if any(f".{target}.lora_" in name for name in shapes_with_all_targets):
            continue
        # No LoRA tensor has this target in its name. The target may still have an effect, because peft translates some
        # names, such as those of experts that transformers fuses on loading. So the adapter is built again without the
        # target. If the adapter then differs, or cannot be built, the target is needed.
        other_targets = [other_target for other_target in all_targets if other_target != target]
        with suppress(UsageError):
            if other_targets and adapter_shapes(other_targets) == shapes_with_all_targets:
                idle_targets.append(target)
    return idle_targets


def trained_tensors(model: Any) -> dict[str, torch.nn.Parameter]:
    """Returns the trained tensors, by their names in a saved model or adapter. A tied tensor is there once."""
    return {_saved_name(name): tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def trained_shapes(model: Any) -> Shapes:
    """Returns the shape of each of the model's `trained_tensors`."""
    # Under ZeRO-3 a parameter is empty between uses, and DeepSpeed keeps its real shape in `ds_shape`.
    return {name: tuple(getattr(tensor, "ds_shape", tensor.shape)) for name, tensor in trained_tensors(model).items()}


def tied_tensor_aliases(model: Any) -> dict[str, str]:
    """Maps each alias of a tied tensor to the tensor's first name, which is the name that `trained_tensors` uses.

    For example, a model with a tied head gives {"lm_head.weight": "model.embed_tokens.weight"}.
    """
    first_name_by_tensor = {tensor: name for name, tensor in model.named_parameters()}
    first_name_by_tied_name = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        first_name = first_name_by_tensor[tensor]
        if name != first_name:
            first_name_by_tied_name[name] = first_name
    return first_name_by_tied_name


def _saved_name(name: str) -> str:
    """Returns the name that a parameter has in a saved model or adapter.

    peft adds a prefix to a LoRA tensor's name, and drops the name of the adapter, which is "default". For example,
    "model.q_proj.lora_A.default.weight" is saved as "base_model.model.model.q_proj.lora_A.weight".
    """
    if ".lora_" in name:
        return "base_model.model." + name.replace(".default", "")
    return name

"""Loads a language model with transformers, and names its tensors, the same way for engines and learners."""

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
from transformers.pytorch_utils import Conv1D

from raylrl.errors import UsageError, first_line
from raylrl.models.architecture import Architecture, first_of, is_within

if TYPE_CHECKING:  # The learner's benchmark runs on machines that have only torch and transformers.
    from raylrl.config.models import Lora, ModelSettings

Shapes = dict[str, tuple[int, ...]]
NOISE = re.compile(r"dropout|pdrop$|layerdrop$|jitter_noise$")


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
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).dtype


def auto_class(config: Any) -> Any:
    """A text model that was published inside a vision one is loaded as that, so that it keeps its tensors' names."""
    with_vision = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    is_named = with_vision and with_vision.__name__ in (config.architectures or [])
    is_vision = is_named or (with_vision and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
    return AutoModelForImageTextToText if is_vision else AutoModelForCausalLM


def load_model(
    folder: Path, dtype: torch.dtype | str, kind: Any = None, changes: dict[str, Any] | None = None, **options: Any
) -> Any:
    """The whole model, without dropout. `changes` go into its config, and `options` to `from_pretrained`."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes or {})
    if first_of(config.get_text_config(), "attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # SDPA would drop the cap without a word.
    model = (kind or auto_class(config)).from_pretrained(
        folder, config=config, dtype=dtype, ignore_mismatched_sizes=bool(changes), **options
    )
    return with_cpu_kernels(without_dropout(model))


def with_cpu_kernels(model: Any) -> Any:
    """Without this, transformers calls any installed package of GPU kernels even for tensors on a CPU."""
    for namespace in (vars(sys.modules[it]) for it in {type(it).__module__ for it in model.modules()}):
        functions = {name: it for name, it in namespace.items() if inspect.isfunction(it)}
        namespace |= {
            name: _by_device(it) for name, it in functions.items() if it.__code__.co_filename.endswith("hub_kernels.py")
        }
    return model


def _by_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    plain = inspect.unwrap(kernel)

    @wraps(kernel)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        is_on_cpu = any(torch.is_tensor(it) and it.is_cpu for it in (*args, *kwargs.values())[:1])
        return (plain if is_on_cpu else kernel)(*args, **kwargs)

    return chosen


def without_dropout(model: Any) -> Any:
    """Dropout would make the learner's log-probs differ from the sampler's. So would a router's jitter."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, vars(module).get("config", module)):
            vars(holder).update(
                {key: 0.0 for key, it in vars(holder).items() if type(it) is float and NOISE.search(key)}
            )
    return model


def without_towers(model: Any) -> Any:
    """Frees the parts for pictures or sound. An export takes them from the model's files."""
    for name in Architecture.of(model).towers:
        model.set_submodule(name, torch.nn.Identity())
    return model


def empty_model(folder: Path, *, with_towers: bool = False) -> Any:
    """The model's structure, with no memory behind its tensors."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    return model if with_towers else without_towers(model)


def choose_trained(model: Any, settings: ModelSettings) -> Any:
    """Freezes all that training leaves alone, and adds any adapters in place. Returns their PEFT config, or None."""
    if settings.lora.rank:
        return add_lora(model, settings.lora, adapts_routers=settings.train_routers)
    for name in () if settings.train_routers else Architecture.of(model).routers:
        model.get_submodule(name).requires_grad_(False)
    return None


def add_lora(model: Any, lora: Lora, *, adapts_routers: bool = False) -> Any:
    """Adds adapters in place and freezes the rest. Returns their PEFT config."""
    import peft

    architecture, depth = Architecture.of(model), model.config.get_text_config().num_hidden_layers
    layers = list(range(max(depth - lora.layers, 0), depth)) if lora.layers else None
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, task_type="CAUSAL_LM")
    linear = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear | Conv1D) and "." in name]
    # By a short name, peft would also adapt routers and routed experts, and whoever loads the export a tower.
    paths = []
    if not lora.targets and (architecture.experts or architecture.folded) and not adapts_routers:
        paths = [it for it in linear if not is_within(it, architecture.routers + architecture.folded)]
        paths = [it for it in paths if not layers or any(f".{layer}." in it for layer in layers)]
        config.target_modules = set(paths)
    elif layers:  # peft takes no layers beside "all-linear".
        config.layers_to_transform = layers
        config.target_modules = set(lora.targets or (it.rpartition(".")[2] for it in linear))
    else:
        config.target_modules = set(lora.targets) if lora.targets else "all-linear"
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UsageError(f"lora.targets does not fit this model: {first_line(error)}") from None
    if paths or architecture.towers:
        config.layers_to_transform = layers if config.target_parameters else None
        config.target_modules = [
            name
            for name, it in model.named_modules()
            if isinstance(it, peft.tuners.lora.LoraLayer) and not isinstance(it, peft.tuners.lora.ParamWrapper)
        ]
    else:
        config.target_modules = sorted({name.rpartition(".")[2] for name in config.target_modules})
    return config


def idle_lora_targets(folder: Path, settings: ModelSettings) -> list[str]:
    """Those of `lora.targets` without which the adapter would be the same. peft passes over them in silence."""

    def adapted_by(targets: list[str]) -> Shapes:
        model = empty_model(folder)
        add_lora(model, settings.lora.model_copy(update={"targets": targets}), adapts_routers=settings.train_routers)
        return trained_shapes(model)

    targets, idle = settings.lora.targets or [], []
    adapted = adapted_by(targets)
    for target in targets:
        if any(f".{target}.lora_" in name for name in adapted):
            continue
        # peft also knows other names, such as those that a mixture's fused experts have in a checkpoint.
        others = [other for other in targets if other != target]
        with suppress(UsageError):
            if others and adapted_by(others) == adapted:
                idle.append(target)
    return idle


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

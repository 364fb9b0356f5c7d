"""A model's dimensions, read from its config and from a copy of it that has no memory behind its tensors."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel
from transformers.pytorch_utils import Conv1D

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError, first_line
from raylrl.learner.logprobs import FastPaths
from raylrl.models.architecture import Architecture, AttentionLayer, first_of, is_within
from raylrl.models.files import base_and_adapter
from raylrl.models.quantization import BITS, quantizable
from raylrl.models.weights import choose_trained, empty_model

MXFP4_BITS = 4.25


@dataclass(frozen=True)
class ModelShape:
    """All are counts of elements, not of bytes. A tower for pictures or sound is not loaded, and so not counted."""

    architecture: Architecture
    parameters: int  # With the adapter's. A tied tensor counts once.
    active: int  # Those that one token meets, which in a mixture are far fewer.
    trained: int
    largest: int  # In one trained tensor.
    is_adapted: bool
    quantized: int  # The parameters that are held in `quantized_bits`.
    quantized_bits: float
    layers: int
    trained_layers: int  # From the top down.
    trained_inputs: int  # The summed input widths of one layer's trained linear maps.
    hidden: int
    feed_forward: int  # With experts, of all that one token visits.
    vocabulary: int
    is_packed: bool
    chunks_head: bool

    @property
    def frozen(self) -> int:
        return self.parameters - self.trained

    @property
    def widest(self) -> AttentionLayer:
        """The attention layer with the widest queries."""
        layers = self.architecture.attention or [AttentionLayer(1, 1, self.hidden)]
        return max(layers, key=lambda it: it.heads * it.head_dim)


def shape_of(model: ModelSettings, *, is_language_model: bool, is_policy: bool) -> ModelShape:
    """`model.adapter` is merged into the weights, so it adds nothing."""
    folder, _ = base_and_adapter(model, weights=False)
    shaping = {"quantization"} | ({"lora", "train_routers", "max_model_len"} if is_policy else set())
    try:
        return _read(folder, is_language_model, is_policy, model.model_dump_json(include=shaping))
    except (ValueError, OSError, AttributeError) as error:
        raise UsageError(f"Cannot size {model.path} from its config: {first_line(error)}") from None


@cache
def _read(folder: Path, is_language_model: bool, is_policy: bool, settings_json: str) -> ModelShape:
    settings = ModelSettings.model_validate_json(settings_json)
    with torch.device("meta"):
        if is_language_model:
            model = empty_model(folder)
        else:
            model = AutoModel.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        ends = [it for it in (model.get_input_embeddings(), model.get_output_embeddings()) if it is not None]
        architecture, config, lora = Architecture.of(model), model.config.get_text_config(), settings.lora
        in_experts = sum(it.numel() for name, it in model.named_parameters() if is_within(name, architecture.experts))
        quantized, bits = _quantized(model, settings, in_experts, ends)
        choose_trained(model, settings)
    paths = FastPaths.of(model, settings.max_model_len) if is_policy else None
    layers, parameters = config.num_hidden_layers, sum(it.numel() for it in model.parameters())
    trained = [it.numel() for it in model.parameters() if it.requires_grad]
    trained_layers = min(lora.layers, layers) if lora.rank and lora.layers else layers
    idle_share = (
        1 - architecture.experts_per_token / architecture.experts_in_layer if architecture.experts_in_layer else 0
    )
    return ModelShape(
        architecture=architecture,
        parameters=parameters,
        active=parameters - int(in_experts * idle_share),
        trained=sum(trained),
        largest=max(trained),
        is_adapted=bool(lora.rank),
        quantized=quantized,
        quantized_bits=bits,
        layers=layers,
        trained_layers=trained_layers,
        trained_inputs=sum(_trained_input(it) for it in model.modules() if it not in ends) // trained_layers,
        hidden=config.hidden_size,
        feed_forward=_feed_forward(config, architecture),
        vocabulary=config.vocab_size,
        is_packed=bool(paths and not paths.no_packing),
        chunks_head=bool(paths and not paths.no_chunked_head),
    )


def _trained_input(module: Any) -> int:
    if not isinstance(module, torch.nn.Linear | Conv1D) or not module.weight.requires_grad:
        return 0
    return module.in_features if isinstance(module, torch.nn.Linear) else module.nx


def _feed_forward(config: Any, architecture: Architecture) -> int:
    dense = first_of(config, "intermediate_size", "ffn_dim", "hidden_dim", "n_inner") or 4 * config.hidden_size
    if not architecture.experts:
        return dense
    expert = first_of(config, "moe_intermediate_size") or dense
    shared = first_of(config, "shared_expert_intermediate_size") or expert * (first_of(config, "n_shared_experts") or 0)
    return expert * architecture.experts_per_token + shared


def _quantized(model: Any, settings: ModelSettings, in_experts: int, ends: list[Any]) -> tuple[int, float]:
    """How many parameters are held quantised, and in how many bits each."""
    if settings.quantization == "int4":
        return sum(model.get_parameter(it).numel() for it in quantizable(model)), BITS
    scheme = {} if settings.quantization else getattr(model.config, "quantization_config", None) or {}
    if scheme.get("quant_method") == "mxfp4":
        return in_experts, MXFP4_BITS
    groups = (it.get("weights") or {} for it in scheme.get("config_groups", {}).values())
    bits = 8 if scheme.get("quant_method") == "fp8" else scheme.get("bits") or next(groups, {}).get("num_bits")
    in_layers = sum(it.numel() for it in set(model.parameters()) - {it.weight for it in ends})
    return (in_layers, bits) if bits else (0, 0)

"""A model's dimensions, read from its config and from a copy of it that has no memory behind its tensors."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel
from transformers.pytorch_utils import Conv1D

from raylrl.config.models import Lora, ModelSettings
from raylrl.errors import UsageError, first_line
from raylrl.learner.logprobs import packing_obstacle
from raylrl.models.files import base_and_adapter
from raylrl.models.weights import add_lora, empty_model


@dataclass(frozen=True)
class ModelShape:
    """All are counts of elements, not of bytes."""

    parameters: int  # With the adapter's. A tied tensor counts once.
    trained: int  # All of them, or the adapter's.
    embeddings: int  # Those of the input embedding and the output head.
    layers: int
    trained_layers: int  # From the top down.
    trained_inputs: int  # The summed input widths of one layer's trained linear maps.
    hidden: int
    feed_forward: int  # With experts, of all that one token visits.
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int | None
    quantized_bits: int | None
    is_packed: bool

    @property
    def frozen(self) -> int:
        return self.parameters - self.trained

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.key_heads * self.head_dim


def shape_of(model: ModelSettings, *, is_language_model: bool, adapted: bool) -> ModelShape:
    """`model.lora` counts only if `adapted`. `model.adapter` is merged into the weights, so it adds nothing."""
    folder, _ = base_and_adapter(model, weights=False)
    try:
        return _read(folder, is_language_model, (model.lora if adapted else Lora()).model_dump_json())
    except (ValueError, OSError, AttributeError) as error:
        raise UsageError(f"Cannot size {model.path} from its config: {first_line(error)}") from None


@cache
def _read(folder: Path, is_language_model: bool, lora_json: str) -> ModelShape:
    lora = Lora.model_validate_json(lora_json)
    with torch.device("meta"):
        model = empty_model(folder) if is_language_model else AutoModel.from_config(AutoConfig.from_pretrained(folder))
        ends = [it for it in (model.get_input_embeddings(), model.get_output_embeddings()) if it is not None]
        if lora.rank:
            add_lora(model, lora)
    config = model.config.get_text_config()
    layers, hidden, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    trained_layers = min(lora.layers, layers) if lora.rank and lora.layers else layers
    return ModelShape(
        parameters=sum(it.numel() for it in model.parameters()),
        trained=sum(it.numel() for it in model.parameters() if it.requires_grad),
        embeddings=sum(weight.numel() for weight in {it.weight for it in ends}),
        layers=layers,
        trained_layers=trained_layers,
        trained_inputs=sum(_trained_input(it) for it in model.modules() if it not in ends) // trained_layers,
        hidden=hidden,
        feed_forward=_feed_forward(config),
        heads=heads,
        key_heads=_first(config, "num_key_value_heads") or heads,
        head_dim=_first(config, "head_dim") or hidden // heads,
        vocabulary=config.vocab_size,
        max_positions=_first(config, "max_position_embeddings"),
        quantized_bits=_quantized_bits(model.config),
        is_packed=is_language_model and packing_obstacle(model) is None,
    )


def _trained_input(module: Any) -> int:
    if not isinstance(module, torch.nn.Linear | Conv1D) or not module.weight.requires_grad:
        return 0
    return module.in_features if isinstance(module, torch.nn.Linear) else module.nx


def _feed_forward(config: Any) -> int:
    width = _first(config, "moe_intermediate_size", "intermediate_size", "ffn_dim", "hidden_dim", "n_inner")
    return (width or 4 * config.hidden_size) * (_first(config, "num_experts_per_tok") or 1)


def _quantized_bits(config: Any) -> int | None:
    scheme = getattr(config, "quantization_config", None) or {}
    return 8 if scheme.get("quant_method") == "fp8" else scheme.get("bits")


def _first(config: Any, *names: str) -> int | None:
    """Families of models name the same dimension differently."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), None)

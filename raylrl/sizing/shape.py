"""Reads a model's dimensions and parameter counts, on which the formulas for memory and time rest.

They come from the model's config, and from a copy of the model on torch's meta device, whose tensors take no memory.
"""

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

MXFP4_BITS = 4.25  # Each weight has 4 bits, and each block of 32 weights shares a scale of 8 bits.
FP8_BITS = 8
USUAL_FEED_FORWARD_FACTOR = 4  # If a config names no feed-forward width, as GPT-2's, it is this many hidden widths.


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, in elements and not in bytes. A tower for pictures or sound is not loaded, so not counted."""

    architecture: Architecture
    parameters: int
    """The number of parameters, with those of any LoRA adapter. A tied tensor counts once."""
    active: int
    """The number of parameters that one token meets. In a mixture of experts, that is a small part of them."""
    trained: int
    """The number of parameters that a learner would update."""
    largest_trained_tensor: int
    """The number of parameters in the largest tensor that is trained."""
    is_adapted: bool
    """Whether a LoRA adapter is trained in place of the model's own weights."""
    quantized: int
    """The number of parameters that are held in `quantized_bits` each."""
    quantized_bits: float
    layers: int
    trained_layers: int
    """The number of layers that are trained, which are the top ones."""
    trained_inputs: int
    """The sum of the input widths of one layer's trained linear maps."""
    hidden: int
    """The width of the hidden state."""
    feed_forward: int
    """The inner width of a feed-forward block. With experts, it is the sum over all that one token visits."""
    vocabulary: int
    is_packed: bool
    """Whether the learner can pack several sequences into one micro-batch, with their shared prompt only once."""
    chunks_head: bool
    """Whether the learner can compute the logits a chunk at a time, so that it never holds them all."""

    @property
    def frozen(self) -> int:
        """The number of parameters that are not trained."""
        return self.parameters - self.trained

    @property
    def widest_attention(self) -> AttentionLayer:
        """The attention layer with the widest queries. A model without attention counts as having a single head."""
        if not self.architecture.attention:
            return AttentionLayer(heads=1, key_heads=1, head_dim=self.hidden)
        return max(self.architecture.attention, key=lambda layer: layer.heads * layer.head_dim)


def shape_of(model: ModelSettings, *, is_language_model: bool, is_policy: bool) -> ModelShape:
    """Returns the shape of `model`. A saved adapter, `model.adapter`, is merged into the weights, and adds nothing."""
    folder, _ = base_and_adapter(model, weights=False)
    shaping_keys = {"quantization"}
    if is_policy:
        shaping_keys |= {"lora", "train_routers", "max_model_len"}
    try:
        return _read_shape(folder, is_language_model, is_policy, model.model_dump_json(include=shaping_keys))
    except (ValueError, OSError, AttributeError) as error:
        raise UsageError(f"Cannot size {model.path} from its config: {first_line(error)}") from None


@cache
def _read_shape(folder: Path, is_language_model: bool, is_policy: bool, settings_json: str) -> ModelShape:
    """Builds the model without weights, and measures it. The settings come as JSON, so that the cache can hash them."""
    settings = ModelSettings.model_validate_json(settings_json)
    with torch.device("meta"):
        if is_language_model:
            model = empty_model(folder)
        else:
            model = AutoModel.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        embeddings = _embedding_modules(model)
        architecture = Architecture.of(model)
        config = model.config.get_text_config()
        expert_parameters = _count_expert_parameters(model, architecture)
        quantized_parameters, quantized_bits = _quantization(model, settings, expert_parameters, embeddings)
        choose_trained(model, settings)  # This adds any adapter, and freezes what is not trained.

    is_packed = False
    chunks_head = False
    if is_policy:
        # Each of these fields holds the reason why the model cannot take that fast path, if there is one.
        fast_paths = FastPaths.of(model, settings.max_model_len)
        is_packed = not fast_paths.no_packing
        chunks_head = not fast_paths.no_chunked_head

    trained_layers = config.num_hidden_layers
    if settings.lora.rank and settings.lora.layers:
        trained_layers = min(settings.lora.layers, trained_layers)

    idle_expert_share = 0.0
    if architecture.experts_in_layer:
        idle_expert_share = 1 - architecture.experts_per_token / architecture.experts_in_layer

    parameters = sum(tensor.numel() for tensor in model.parameters())
    trained_tensor_sizes = [tensor.numel() for tensor in model.parameters() if tensor.requires_grad]
    trained_input_widths = [_trained_input_width(module) for module in model.modules() if module not in embeddings]
    return ModelShape(
        architecture=architecture,
        parameters=parameters,
        active=parameters - int(expert_parameters * idle_expert_share),
        trained=sum(trained_tensor_sizes),
        largest_trained_tensor=max(trained_tensor_sizes),
        is_adapted=bool(settings.lora.rank),
        quantized=quantized_parameters,
        quantized_bits=quantized_bits,
        layers=config.num_hidden_layers,
        trained_layers=trained_layers,
        trained_inputs=sum(trained_input_widths) // trained_layers,
        hidden=config.hidden_size,
        feed_forward=_feed_forward_width(config, architecture),
        vocabulary=config.vocab_size,
        is_packed=is_packed,
        chunks_head=chunks_head,
    )


def _embedding_modules(model: Any) -> list[Any]:
    """Returns the model's input embedding and its output head. An encoder has no head."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [module for module in modules if module is not None]


def _count_expert_parameters(model: Any, architecture: Architecture) -> int:
    """Returns the number of parameters in all of the model's routed experts."""
    return sum(tensor.numel() for name, tensor in model.named_parameters() if is_within(name, architecture.experts))


def _trained_input_width(module: Any) -> int:
    """Returns the input width of `module` if it is a trained linear map, and otherwise 0."""
    if isinstance(module, torch.nn.Linear) and module.weight.requires_grad:
        return module.in_features
    if isinstance(module, Conv1D) and module.weight.requires_grad:  # This is GPT-2's kind of linear map.
        return module.nx
    return 0


def _feed_forward_width(config: Any, architecture: Architecture) -> int:
    """Returns the inner width that one token passes through in a layer, over all the experts that it visits."""
    dense_width = first_of(config, "intermediate_size", "ffn_dim", "hidden_dim", "n_inner")
    if not dense_width:
        dense_width = USUAL_FEED_FORWARD_FACTOR * config.hidden_size
    if not architecture.experts:
        return dense_width
    expert_width = first_of(config, "moe_intermediate_size") or dense_width
    shared_expert_count = first_of(config, "n_shared_experts") or 0
    shared_width = first_of(config, "shared_expert_intermediate_size") or expert_width * shared_expert_count
    return expert_width * architecture.experts_per_token + shared_width


def _quantization(
    model: Any, settings: ModelSettings, expert_parameters: int, embeddings: list[Any]
) -> tuple[int, float]:
    """Returns how many parameters are held quantised, and in how many bits each."""
    if settings.quantization == "int4":
        return sum(model.get_parameter(name).numel() for name in quantizable(model)), BITS
    if settings.quantization:  # The setting takes the place of the checkpoint's own scheme.
        return 0, 0

    scheme = getattr(model.config, "quantization_config", None) or {}
    if scheme.get("quant_method") == "mxfp4":
        return expert_parameters, MXFP4_BITS
    bits = _bits_of_scheme(scheme)
    if not bits:
        return 0, 0
    layer_tensors = set(model.parameters()) - {module.weight for module in embeddings}
    return sum(tensor.numel() for tensor in layer_tensors), bits


def _bits_of_scheme(scheme: dict[str, Any]) -> float | None:
    """Returns the bits of a weight under a checkpoint's `quantization_config`, or None if it does not say."""
    if scheme.get("quant_method") == "fp8":
        return FP8_BITS
    if scheme.get("bits"):  # AWQ and GPTQ say it here.
        return scheme["bits"]
    # compressed-tensors says it for each group of modules. The first group stands for all.
    groups = list(scheme.get("config_groups", {}).values())
    if not groups:
        return None
    weight_scheme = groups[0].get("weights") or {}
    return weight_scheme.get("num_bits")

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
from raylrl.learner.logprobs import FastPathObstacles
from raylrl.models.architecture import Architecture, AttentionLayer, first_numeric_attribute, is_within_modules
from raylrl.models.files import fetch_base_and_adapter
from raylrl.models.quantization import INT4_BITS_PER_WEIGHT, quantizable_weight_names
from raylrl.models.weights import meta_device_model, set_trainable_parameters

MXFP4_BITS = 4.25  # Each weight has 4 bits, and each block of 32 weights shares a scale of 8 bits.
FP8_BITS = 8
USUAL_FEED_FORWARD_FACTOR = 4  # If a config states no feed-forward width, it is this many times the hidden size.


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, in elements and not in bytes. Vision and audio modules are not loaded, so are not counted."""

    architecture: Architecture
    parameters: int
    """The number of parameters, with those of any LoRA adapter. A tied tensor counts once."""
    active_parameters: int
    """The number of parameters that one token uses. A mixture of experts uses only a small part of the total."""
    trained_parameters: int
    """The number of parameters that a learner would update."""
    largest_trained_numel: int
    """The number of parameters in the largest tensor that is trained."""
    uses_lora: bool
    """Whether a LoRA adapter is trained in place of the model's own weights."""
    quantized_parameters: int
    """The number of parameters that are held quantised."""
    quantized_bits: float
    """The bits that each quantised parameter takes, or 0 if no parameter is quantised."""
    layers: int
    trained_layers: int
    """The number of layers that are trained, which are the top ones."""
    trained_input_width_per_layer: int
    """The sum of the input sizes of the trained linear layers in one decoder layer. Autograd saves these inputs."""
    hidden_size: int
    """The width of the hidden state."""
    intermediate_size: int
    """The inner width of a feed-forward block. With experts, it is the sum over the experts of one token."""
    vocab_size: int
    packs_sequences: bool
    """Whether the learner can pack several sequences into one micro-batch, with their shared prompt only once."""
    chunks_logits: bool
    """Whether the learner can compute the logits a chunk at a time, so that it never holds them all."""

    @property
    def frozen_parameters(self) -> int:
        """The number of parameters that are not trained."""
        return self.parameters - self.trained_parameters

    @property
    def widest_attention_layer(self) -> AttentionLayer:
        """The attention layer with the widest queries. A model without attention counts as having a single head."""
        if not self.architecture.attention_layers:
            return AttentionLayer(heads=1, key_heads=1, head_dim=self.hidden_size)
        return max(self.architecture.attention_layers, key=lambda layer: layer.heads * layer.head_dim)


def shape_of(model: ModelSettings, *, is_language_model: bool, is_policy: bool) -> ModelShape:
    """Returns the shape of `model`, which is an encoder or a reward model unless `is_language_model`.

    A policy is a model that the run trains, so its LoRA settings count too. A saved adapter, `model.adapter`, is
    merged into the weights on loading, so it adds no parameters.
    """
    folder, _ = fetch_base_and_adapter(model, download_weights=False)
    # Only the settings that affect the shape are passed on, so that the cached shape is reused when others change.
    relevant_settings = {"quantization"}
    if is_policy:
        relevant_settings |= {"lora", "train_routers", "max_model_len"}
    try:
        settings_json = model.model_dump_json(include=relevant_settings)
        return _read_shape(folder, is_language_model, is_policy, settings_json)
    except (ValueError, OSError, AttributeError) as error:
        raise UsageError(f"Cannot size {model.path} from its config: {first_line(error)}") from None


@cache
def _read_shape(folder: Path, is_language_model: bool, is_policy: bool, settings_json: str) -> ModelShape:
    """Builds the model without weights, and measures it. The settings come as JSON, so that the cache can hash them."""
    settings = ModelSettings.model_validate_json(settings_json)
    with torch.device("meta"):
        if is_language_model:
            model = meta_device_model(folder)
        else:
            model = AutoModel.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        embeddings = _embedding_modules(model)
        architecture = Architecture.of(model)
        config = model.config.get_text_config()
        expert_parameters = _count_expert_parameters(model, architecture)
        quantized_parameters, quantized_bits = _count_quantized_parameters(
            model, settings, expert_parameters, embeddings
        )
        set_trainable_parameters(model, settings)  # This also adds any LoRA adapter.

    packs_sequences = False
    chunks_logits = False
    if is_policy:
        # The learner's fast paths are packing sequences and chunking the logits. For each of the two, `obstacles` holds
        # the reason why this model cannot use it, or None if it can.
        obstacles = FastPathObstacles.of(model, settings.max_model_len)
        packs_sequences = not obstacles.packing_obstacle
        chunks_logits = not obstacles.chunked_head_obstacle

    trained_layers = config.num_hidden_layers
    if settings.lora.rank and settings.lora.layers:
        trained_layers = min(settings.lora.layers, trained_layers)

    idle_expert_share = 0.0  # This is the share of a layer's experts that one token is not routed to.
    if architecture.experts_in_layer:
        idle_expert_share = 1 - architecture.experts_per_token / architecture.experts_in_layer

    parameters = sum(tensor.numel() for tensor in model.parameters())
    trained_tensor_sizes = [tensor.numel() for tensor in model.parameters() if tensor.requires_grad]
    trained_input_widths = [_trained_input_width(module) for module in model.modules() if module not in embeddings]
    return ModelShape(
        architecture=architecture,
        parameters=parameters,
        active_parameters=parameters - int(expert_parameters * idle_expert_share),
        trained_parameters=sum(trained_tensor_sizes),
        largest_trained_numel=max(trained_tensor_sizes),
        uses_lora=bool(settings.lora.rank),
        quantized_parameters=quantized_parameters,
        quantized_bits=quantized_bits,
        layers=config.num_hidden_layers,
        trained_layers=trained_layers,
        trained_input_width_per_layer=sum(trained_input_widths) // trained_layers,
        hidden_size=config.hidden_size,
        intermediate_size=_feed_forward_width(config, architecture),
        vocab_size=config.vocab_size,
        packs_sequences=packs_sequences,
        chunks_logits=chunks_logits,
    )


def _embedding_modules(model: Any) -> list[Any]:
    """Returns the model's input embedding and its output head. An encoder has no head."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [module for module in modules if module is not None]


def _count_expert_parameters(model: Any, architecture: Architecture) -> int:
    """Returns the number of parameters in all of the model's routed experts."""
    count = 0
    for name, tensor in model.named_parameters():
        if is_within_modules(name, architecture.expert_modules):
            count += tensor.numel()
    return count


def _trained_input_width(module: Any) -> int:
    """Returns the input width of `module` if it is a trained linear layer, and otherwise 0."""
    if isinstance(module, torch.nn.Linear) and module.weight.requires_grad:
        return module.in_features
    if isinstance(module, Conv1D) and module.weight.requires_grad:  # This is GPT-2's kind of linear layer.
        return module.nx  # This is Conv1D's name for `in_features`.
    return 0


def _feed_forward_width(config: Any, architecture: Architecture) -> int:
    """Returns the inner width that one token passes through in a layer, over all the experts that it visits."""
    # Model families have different names for this width.
    dense_width = first_numeric_attribute(config, "intermediate_size", "ffn_dim", "hidden_dim", "n_inner")
    if not dense_width:
        dense_width = USUAL_FEED_FORWARD_FACTOR * config.hidden_size
    if not architecture.expert_modules:
        return dense_width
    expert_width = first_numeric_attribute(config, "moe_intermediate_size") or dense_width
    # Every token also passes through any shared experts. A config states either their total width or their number.
    shared_expert_count = first_numeric_attribute(config, "n_shared_experts") or 0
    stated_shared_width = first_numeric_attribute(config, "shared_expert_intermediate_size")
    shared_width = stated_shared_width or expert_width * shared_expert_count
    return expert_width * architecture.experts_per_token + shared_width


def _count_quantized_parameters(
    model: Any, settings: ModelSettings, expert_parameters: int, embeddings: list[Any]
) -> tuple[int, float]:
    """Returns how many parameters are held quantised, and in how many bits each. Both are 0 if none is quantised."""
    if settings.quantization == "int4":
        int4_parameters = sum(model.get_parameter(name).numel() for name in quantizable_weight_names(model))
        return int4_parameters, INT4_BITS_PER_WEIGHT
    if settings.quantization:  # The only other value is "none", under which quantised files are converted to bf16.
        return 0, 0

    # The setting is unset, so the weights stay as they are in the model's files.
    scheme = getattr(model.config, "quantization_config", None) or {}
    if scheme.get("quant_method") == "mxfp4":  # gpt-oss uses this method, and only for its experts.
        return expert_parameters, MXFP4_BITS
    bits = _bits_of_scheme(scheme)
    if not bits:  # The files are not quantised, or their scheme is unknown.
        return 0, 0
    # All parameters but those of the input embedding and the head are assumed to be quantised.
    layer_tensors = set(model.parameters()) - {module.weight for module in embeddings}
    return sum(tensor.numel() for tensor in layer_tensors), bits


def _bits_of_scheme(scheme: dict[str, Any]) -> float | None:
    """Returns the bits of a weight under a checkpoint's `quantization_config`, or None if it does not say."""
    if scheme.get("quant_method") == "fp8":
        return FP8_BITS
    if scheme.get("bits"):  # AWQ and GPTQ use this key.
        return scheme["bits"]
    # The compressed-tensors format states the bits for each group of modules. The first group is taken to be typical.
    groups = list(scheme.get("config_groups", {}).values())
    if not groups:
        return None
    weight_scheme = groups[0].get("weights") or {}
    return weight_scheme.get("num_bits")

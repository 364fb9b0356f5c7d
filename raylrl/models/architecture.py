"""Describes a model's architecture, as read from its transformers config and its modules.

Learners, engines and the memory estimates ask an `Architecture` what a model needs, and never go by the name of its
family, such as Llama. The description may miss something that a new family does, so each of raylrl's faster code
paths is also tried on a small random copy of the model before it is used (see miniature.py).
"""

import re
from dataclasses import dataclass
from typing import Any

from raylrl.models.context import context_length, rope_parameters

# These are values in a config's `layer_types`. Sequences can share a prefix's computation only in the "known" layers.
KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv"}
RECURRENT_LAYERS = {"linear_attention", "conv", "mamba"}
# This matches the name of a layer's feed-forward block, such as model.layers.3.mlp.
FEED_FORWARD_NAME = re.compile(r"^[^\d]*\.\d+\.(mlp|feed_forward|block_sparse_moe|shared_mlp)$")
DEFAULT_CONVOLUTION_WIDTH = 4


@dataclass(frozen=True)
class AttentionLayer:
    """The sizes and options of one attention layer."""

    heads: int
    key_heads: int
    head_dim: int
    window: int | None = None
    """With sliding-window attention, the number of keys that a query sees."""
    softcap: float | None = None
    """If set, a tanh squeezes the attention scores to between minus and plus this bound."""
    has_sinks: bool = False
    """Whether each head's softmax has a further, learned score, whose weight goes to no value."""
    latent_cache_elements: int | None = None
    """With latent attention, the number of elements that vLLM caches for a token in place of its keys and values."""


@dataclass(frozen=True)
class Architecture:
    """What a model is made of. Modules are given by their dotted names, such as model.layers.0.mlp."""

    attention_layers: tuple[AttentionLayer, ...]
    recurrent_layer_count: int
    """The number of layers that mix tokens by a convolution or a recurrence, and not by attention."""
    recurrent_state_elements: int
    """The number of elements that all the recurrent layers together keep for one sequence."""
    feed_forward_modules: tuple[str, ...]
    """Each layer's feed-forward block, which contains any routers and experts."""
    expert_modules: tuple[str, ...]
    """The modules that hold routed experts. Each mixture-of-experts layer has one."""
    router_modules: tuple[str, ...]
    """The gates beside the experts: the gate that chooses experts, and any gate that weights a shared expert."""
    experts_in_layer: int
    experts_per_token: int
    vision_and_audio_modules: tuple[str, ...]
    """The *towers* of a multimodal model, which encode pictures or sound. Text never reaches them."""
    modules_folded_by_vllm: tuple[str, ...]
    """The projections that vLLM merges into other weights on loading, and so cannot apply a LoRA adapter to."""
    logit_scale: float
    """The factor by which the model multiplies its head's output."""
    logit_softcap: float | None
    """If set, a tanh squeezes the logits to between minus and plus this bound."""
    max_positions: int
    """The context length after any RoPE scaling, or 0 if the config states no length."""
    rope_limit: int | None
    """In a sequence that is longer than this, the rotary embedding changes for every token, even the earliest."""
    unknown_layers: tuple[str, ...]
    """The config's layer types that are not among `KNOWN_LAYERS`."""

    @staticmethod
    def of(model: Any) -> "Architecture":
        """Returns the architecture of a transformers model, which needs no weights."""
        config = model.config.get_text_config()
        layer_configs = _layer_configs(config)
        layer_types = _layer_types(config, layer_configs)
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())

        attention_layers = []
        recurrent_configs = []
        for layer_config, layer_type in zip(layer_configs, layer_types, strict=False):
            if layer_type in RECURRENT_LAYERS:
                recurrent_configs.append(layer_config)
            elif "attention" in layer_type:
                attention_layers.append(_attention_layer(layer_config, layer_type, has_sinks))

        towers = _tower_names(model)
        text_module_names = [name for name, _ in model.named_modules() if not is_within_modules(name, towers)]
        experts = tuple(name for name in text_module_names if name.endswith(".experts"))
        logit_multiplier = first_numeric_attribute(config, "logit_scale", "lm_head_multiplier") or 1
        logit_divisor = first_numeric_attribute(config, "logits_scaling") or 1
        return Architecture(
            attention_layers=tuple(attention_layers),
            recurrent_layer_count=len(recurrent_configs),
            recurrent_state_elements=sum(_recurrent_state_size(layer_config) for layer_config in recurrent_configs),
            feed_forward_modules=tuple(name for name in text_module_names if FEED_FORWARD_NAME.search(name)),
            expert_modules=experts,
            router_modules=_router_names(text_module_names, experts),
            experts_in_layer=first_numeric_attribute(config, "num_local_experts", "n_routed_experts", "num_experts")
            or 0,
            experts_per_token=first_numeric_attribute(
                config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
            )
            or 0,
            vision_and_audio_modules=towers,
            modules_folded_by_vllm=tuple(name for name in text_module_names if _is_folded_by_vllm(model, name)),
            logit_scale=logit_multiplier / logit_divisor,
            logit_softcap=first_numeric_attribute(config, "final_logit_softcapping", "logits_soft_cap"),
            max_positions=context_length(config.to_dict())
            or first_numeric_attribute(config, "max_position_embeddings")
            or 0,
            rope_limit=_rope_limit(config),
            unknown_layers=tuple(sorted(set(layer_types) - KNOWN_LAYERS)),
        )

    def prefix_sharing_obstacle(self, max_length: int | None) -> str | None:
        """Returns why sequences of up to `max_length` tokens cannot share the computation of a common prefix.

        Returns None if the config shows no such reason.
        """
        if self.unknown_layers:
            return f"it has {' and '.join(self.unknown_layers)} layers"
        longest_sequence = min(max_length or self.max_positions, self.max_positions)
        if self.rope_limit and longest_sequence > self.rope_limit:
            return f"its rotary embedding changes beyond {self.rope_limit} tokens, and its max_model_len is above that"
        return None

    def sequence_parallel_obstacle(self, workers: int) -> str | None:
        """Returns why the model cannot be trained with sequence parallelism over `workers`, or None if it can.

        Each worker takes a stretch of a sequence's tokens, except in attention, where it takes a share of the heads.
        """
        if self.recurrent_layer_count:
            return "its recurrent layers need a sequence's tokens in one place"
        for layer in self.attention_layers:
            heads_divide = layer.heads % workers == 0
            # Where there are fewer key heads than workers, each key head is repeated for several workers.
            key_heads_divide = layer.key_heads % workers == 0 or workers % layer.key_heads == 0
            if not heads_divide or not key_heads_divide:
                heads = f"{layer.heads} attention heads and {layer.key_heads} key heads"
                return f"its {heads} do not divide among {workers}"
        return None

    @property
    def features_beyond_llama(self) -> list[str]:
        """What the model has that a Llama lacks, in words."""
        presence_by_feature = {
            "sliding windows": any(layer.window for layer in self.attention_layers),
            "soft caps": self.logit_softcap or any(layer.softcap for layer in self.attention_layers),
            "sinks": any(layer.has_sinks for layer in self.attention_layers),
            "latent attention": any(layer.latent_cache_elements for layer in self.attention_layers),
            "a scaled head": self.logit_scale != 1,
            "recurrent layers": self.recurrent_layer_count,
            "experts": self.expert_modules,
            "a vision tower": self.vision_and_audio_modules,
        }
        return [feature for feature, is_present in presence_by_feature.items() if is_present]


def first_numeric_attribute(config: Any, *names: str) -> Any:
    """Returns the value of the first of these attributes of `config` that is a number, or None.

    Model families give the same number different names, such as `num_experts` and `n_routed_experts`.
    """
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int | float):
            return value
    return None


def is_within_modules(name: str, modules: tuple[str, ...]) -> bool:
    """Returns whether the module or tensor called `name` is one of `modules`, or lies inside one of them."""
    prefixes = tuple(f"{module_name}." for module_name in modules)
    return f"{name}.".startswith(prefixes)


def _parent_name(name: str) -> str:
    """Returns the name of the module that holds the module `name`. That is "" for a child of the model itself."""
    parent_name, _, _ = name.rpartition(".")
    return parent_name


def _layer_configs(config: Any) -> list[Any]:
    """Returns a config for each layer. In most models, all layers share the model's own config."""
    if config.is_heterogeneous:
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers


def _layer_types(config: Any, layer_configs: list[Any]) -> list[str]:
    """Returns the type of each layer. If the config lists none, all layers have the same type of attention."""
    listed_types = getattr(config, "layer_types", None)
    if listed_types:
        return list(listed_types)
    has_window = any(first_numeric_attribute(layer_config, "sliding_window") for layer_config in layer_configs)
    common_type = "sliding_attention" if has_window else "full_attention"
    return [common_type] * len(layer_configs)


def _attention_layer(config: Any, layer_type: str, has_sinks: bool) -> AttentionLayer:
    heads = first_numeric_attribute(config, "num_attention_heads") or 1
    latent_size = first_numeric_attribute(config, "kv_lora_rank")
    if latent_size:  # The key's rotary part is cached beside the compressed keys and values.
        latent_size += config.qk_rope_head_dim
    window = None
    if layer_type == "sliding_attention":
        window = first_numeric_attribute(config, "sliding_window")
    return AttentionLayer(
        heads=heads,
        key_heads=first_numeric_attribute(config, "num_key_value_heads") or heads,
        head_dim=first_numeric_attribute(config, "qk_head_dim", "head_dim") or config.hidden_size // heads,
        window=window,
        softcap=first_numeric_attribute(config, "attn_logit_softcapping"),
        has_sinks=has_sinks,
        latent_cache_elements=latent_size,
    )


def _recurrent_state_size(config: Any) -> int:
    """Returns the number of elements that one recurrent layer keeps for a sequence.

    The layer keeps the state of its recurrence, and the last few inputs of the convolution that feeds the recurrence.
    """
    stated_width = first_numeric_attribute(
        config, "linear_conv_kernel_dim", "conv_L_cache", "mamba_d_conv", "conv_kernel"
    )
    convolution_width = stated_width or DEFAULT_CONVOLUTION_WIDTH
    value_heads = first_numeric_attribute(config, "linear_num_value_heads")
    if value_heads:
        # This is linear attention with the delta rule, as in Qwen3-Next. It has a key-by-value matrix for each head,
        # and convolves its queries, keys and values.
        value_channels = value_heads * config.linear_value_head_dim
        key_channels = config.linear_num_key_heads * config.linear_key_head_dim
        matrices_size = value_channels * config.linear_key_head_dim
        return matrices_size + convolution_width * (2 * key_channels + value_channels)
    # A state-space layer has a state for each channel. A layer that only convolves has no such state.
    channels = config.hidden_size * (first_numeric_attribute(config, "mamba_expand", "expand") or 1)
    state_per_channel = first_numeric_attribute(config, "mamba_d_state", "ssm_state_size", "state_size") or 0
    return int(channels * (convolution_width + state_per_channel))


def _router_names(module_names: list[str], experts: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the gates and routers that have the same parent as a module of experts."""
    expert_blocks = {_parent_name(name) for name in experts}
    siblings_of_experts = [name for name in module_names if _parent_name(name) in expert_blocks]
    return tuple(name for name in siblings_of_experts if name.endswith(("gate", "router")))


def _tower_names(model: Any) -> tuple[str, ...]:
    """Returns the outermost modules that lie outside the text decoder and head. A text-only model has none."""
    if model.config.get_text_config() is model.config:
        return ()
    name_by_module = {module: name for name, module in model.named_modules()}
    text_modules = (model.get_decoder(), model.get_output_embeddings())
    text_names = tuple(name_by_module[module] for module in text_modules if module in name_by_module)

    # For example, the ancestors of model.language_model are "" and "model".
    ancestors_of_text = set()
    for name in text_names:
        path = name.split(".")
        for depth in range(len(path)):
            ancestors_of_text.add(".".join(path[:depth]))

    towers = []
    for name in name_by_module.values():
        is_beside_text_model = _parent_name(name) in ancestors_of_text and name not in ancestors_of_text
        if is_beside_text_model and not is_within_modules(name, text_names):
            towers.append(name)
    return tuple(towers)


def _is_folded_by_vllm(model: Any, name: str) -> bool:
    """Returns whether vLLM merges the projection called `name` into another weight as it loads the model."""
    attention_name, _, projection_name = name.rpartition(".")
    if projection_name == "kv_b_proj":  # This is latent attention's expansion into keys and values.
        return True
    if projection_name == "k_proj":  # Where `v_proj` is None, the keys also serve as the values.
        attention = model.get_submodule(attention_name)
        return hasattr(attention, "v_proj") and attention.v_proj is None
    return False


def _rope_limit(config: Any) -> int | None:
    """Returns the sequence length beyond which the rotary embedding changes, or None if it never does."""
    for rope in rope_parameters(config.to_dict()):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None

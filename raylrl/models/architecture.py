"""What a model needs, read from its config and its modules. Nothing here or elsewhere goes by a family's name.

It may miss something that a new family does. So each fast path is first tried on a small copy: see `twin`.
"""

import re
from dataclasses import dataclass
from typing import Any

from raylrl.models.context import context_length, rope_parameters

KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv"}
RECURRENT_LAYERS = {"linear_attention", "conv", "mamba"}
FEED_FORWARD = re.compile(r"^[^\d]*\.\d+\.(mlp|feed_forward|block_sparse_moe|shared_mlp)$")


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    key_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    latent: int | None = None
    """With latent attention, the elements that vLLM keeps for a token in place of its keys and values."""


@dataclass(frozen=True)
class Architecture:
    attention: tuple[AttentionLayer, ...]
    recurrent_layers: int
    """Layers that mix tokens by a convolution or a recurrence, and not by attention."""
    recurrent_state: int
    """The elements that those layers keep for one sequence."""
    feed_forwards: tuple[str, ...]
    """Each layer's feed-forward block, with any routers and experts in it."""
    experts: tuple[str, ...]
    """The modules that hold routed experts, one for each such layer."""
    routers: tuple[str, ...]
    """The gates beside those modules: the one that chooses experts, and any that weights a shared expert."""
    experts_in_layer: int
    experts_per_token: int
    towers: tuple[str, ...]
    """The modules for pictures or sound, which text never reaches."""
    folded: tuple[str, ...]
    """The projections that vLLM folds into others as it loads them. It would not apply an adapter on one."""
    logit_scale: float
    logit_softcap: float | None
    max_positions: int
    """Its context, with any stretching. 0 if its config names none."""
    rope_limit: int | None
    """In a longer sequence than this, the rotary embedding changes for every token."""
    unknown_layers: tuple[str, ...]

    @staticmethod
    def of(model: Any) -> "Architecture":
        """`model` needs no weights."""
        config = model.config.get_text_config()
        layers = list(config.per_layer_config) if config.is_heterogeneous else [config] * config.num_hidden_layers
        usual = "sliding_attention" if any(first_of(it, "sliding_window") for it in layers) else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * len(layers)
        towers = _towers(model)
        names = [name for name, _ in model.named_modules() if not is_within(name, towers)]
        experts = [it for it in names if it.endswith(".experts")]
        blocks = {it.rpartition(".")[0] for it in experts}
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        pairs = list(zip(layers, kinds, strict=False))
        recurrent = [layer for layer, kind in pairs if kind in RECURRENT_LAYERS]
        return Architecture(
            attention=tuple(
                _attention(*it, has_sinks) for it in pairs if "attention" in it[1] and it[1] not in RECURRENT_LAYERS
            ),
            recurrent_layers=len(recurrent),
            recurrent_state=sum(map(_recurrent_state, recurrent)),
            feed_forwards=tuple(filter(FEED_FORWARD.search, names)),
            experts=tuple(experts),
            routers=tuple(it for it in names if it.rpartition(".")[0] in blocks and it.endswith(("gate", "router"))),
            experts_in_layer=first_of(config, "num_local_experts", "n_routed_experts", "num_experts") or 0,
            experts_per_token=first_of(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 0,
            towers=towers,
            folded=tuple(it for it in names if _is_folded(model, it)),
            logit_scale=(first_of(config, "logit_scale", "lm_head_multiplier") or 1)
            / (first_of(config, "logits_scaling") or 1),
            logit_softcap=first_of(config, "final_logit_softcapping", "logits_soft_cap"),
            max_positions=context_length(config.to_dict()) or first_of(config, "max_position_embeddings") or 0,
            rope_limit=_rope_limit(config),
            unknown_layers=tuple(sorted(set(kinds) - KNOWN_LAYERS)),
        )

    def sharing_obstacle(self, max_length: int | None) -> str | None:
        """Why sequences of up to `max_length` tokens cannot share a prefix, as far as the config tells."""
        if self.unknown_layers:
            return f"it has {' and '.join(self.unknown_layers)} layers"
        if self.rope_limit and min(max_length or self.max_positions, self.max_positions) > self.rope_limit:
            return f"its rotary embedding changes beyond {self.rope_limit} tokens, and its max_model_len is above that"
        return None

    def splitting_obstacle(self, parts: int) -> str | None:
        """Why `parts` workers cannot each take a run of a sequence's tokens, and in attention a share of the heads."""
        if self.recurrent_layers:
            return "its recurrent layers need a sequence's tokens in one place"
        for it in self.attention:
            if it.heads % parts or (it.key_heads % parts and parts % it.key_heads):
                return f"its {it.heads} attention heads and {it.key_heads} key heads do not divide among {parts}"
        return None

    @property
    def features(self) -> list[str]:
        """What it has that a Llama lacks, in words."""
        present = {
            "sliding windows": any(it.window for it in self.attention),
            "soft caps": self.logit_softcap or any(it.softcap for it in self.attention),
            "sinks": any(it.has_sinks for it in self.attention),
            "latent attention": any(it.latent for it in self.attention),
            "a scaled head": self.logit_scale != 1,
            "recurrent layers": self.recurrent_layers,
            "experts": self.experts,
            "a vision tower": self.towers,
        }
        return [name for name, is_present in present.items() if is_present]


def first_of(config: Any, *names: str) -> Any:
    """The first of these that is a number. Families name the same one differently."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int | float)), None)


def is_within(name: str, modules: tuple[str, ...]) -> bool:
    """Whether the module or tensor `name` is one of `modules`, or lies in one."""
    return f"{name}.".startswith(tuple(f"{it}." for it in modules))


def _attention(config: Any, kind: str, has_sinks: bool) -> AttentionLayer:
    heads, rank = first_of(config, "num_attention_heads") or 1, first_of(config, "kv_lora_rank")
    return AttentionLayer(
        heads=heads,
        key_heads=first_of(config, "num_key_value_heads") or heads,
        head_dim=first_of(config, "qk_head_dim", "head_dim") or config.hidden_size // heads,
        window=first_of(config, "sliding_window") if kind == "sliding_attention" else None,
        softcap=first_of(config, "attn_logit_softcapping"),
        has_sinks=has_sinks,
        latent=rank and rank + config.qk_rope_head_dim,
    )


def _recurrent_state(config: Any) -> int:
    """A delta rule's matrices or a state space's, and the last inputs of the convolution before it."""
    width = first_of(config, "linear_conv_kernel_dim", "conv_L_cache", "mamba_d_conv", "conv_kernel") or 4
    if heads := first_of(config, "linear_num_value_heads"):
        values, keys = heads * config.linear_value_head_dim, config.linear_num_key_heads * config.linear_key_head_dim
        return values * config.linear_key_head_dim + width * (2 * keys + values)
    channels = config.hidden_size * (first_of(config, "mamba_expand", "expand") or 1)
    return int(channels * (width + (first_of(config, "mamba_d_state", "ssm_state_size", "state_size") or 0)))


def _towers(model: Any) -> tuple[str, ...]:
    """In a model whose config holds a text model's, every module beside that text model and the head."""
    if model.config.get_text_config() is model.config:
        return ()
    paths = {module: name for name, module in model.named_modules()}
    text = tuple(paths[it] for it in (model.get_decoder(), model.get_output_embeddings()) if it in paths)
    on_the_way = {".".join(it.split(".")[:depth]) for it in text for depth in range(it.count(".") + 1)}
    beside = (it for it in paths.values() if it.rpartition(".")[0] in on_the_way and it not in on_the_way)
    return tuple(it for it in beside if not is_within(it, text))


def _is_folded(model: Any, name: str) -> bool:
    """Latent attention's expansion into keys and values, or a projection whose keys also serve as the values."""
    attention, _, own = name.rpartition(".")
    return own == "kv_b_proj" or (own == "k_proj" and getattr(model.get_submodule(attention), "v_proj", True) is None)


def _rope_limit(config: Any) -> int | None:
    for rope in rope_parameters(config.to_dict()):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None

"""How many tokens a model can read, by its config.json. This imports no torch, as rollout workers need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The learner's benchmark runs without pydantic.
    from raylrl.config.models import ModelSettings

DEFAULT_CONTEXT = 4096  # For a model whose config names no limit, and whose settings name none either.
YARN = ("yarn", "deepseek_yarn")


def usable_context(config: dict[str, Any], model: "ModelSettings") -> int:
    """The most tokens in a prompt and its reply: the model's own context, or its `max_model_len` if that is less."""
    is_vllm = model.engine_name == "vllm"
    overrides = model.engine_kwargs.get("hf_overrides")
    if is_vllm and isinstance(overrides, dict):
        text_config = (config.get("text_config") or {}) | overrides.get("text_config", {})
        config = config | overrides | {"text_config": text_config}
    # vLLM computes its rotations once, so it cannot change them with a sequence's length as transformers does.
    own = context_length(config, with_dynamic=not is_vllm)
    limits = [limit for limit in (model.max_model_len, own) if limit]
    return min(limits, default=DEFAULT_CONTEXT)


def context_length(config: Mapping[str, Any], *, with_dynamic: bool = True) -> int | None:
    """The text model's context, with any stretching of its rotary embedding. None if `config` names no limit."""
    text = config.get("text_config") or config
    stated = text.get("max_position_embeddings") or text.get("n_positions") or config.get("max_position_embeddings")
    if not stated:
        return None
    # Gemma 3 alone states a length that includes its linear factor, and nothing else in its config says so.
    includes_linear = "gemma3" in str(text.get("model_type") or config.get("model_type"))
    longest = stated
    for rope in rope_parameters(text):
        kind = rope.get("rope_type") or rope.get("type")
        factor = rope.get("factor") or 1
        if kind in YARN:  # Some configs state the stretched length, and others the one before it.
            original = rope.get("original_max_position_embeddings") or stated
            longest = max(longest, original * factor)
        elif (kind == "linear" and not includes_linear) or (kind == "dynamic" and with_dynamic):
            longest = max(longest, stated * factor)
    return int(longest)


def rope_parameters(text_config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """One set of parameters, or one for each kind of layer. As in transformers, the older key wins."""
    rope = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
    by_layer_kind = [value for value in rope.values() if isinstance(value, Mapping)]
    return by_layer_kind or [rope]

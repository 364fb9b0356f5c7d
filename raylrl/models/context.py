"""Works out a model's context length, which is how many tokens it can read, from the contents of its config.json.

A config may *stretch* the context, by scaling the rotary position embedding (RoPE) by a factor. This file imports no
torch, because the processes that run a task's code import it too.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The settings need pydantic, and benchmarks/speed/learner.py must run without it.
    from raylrl.config.models import ModelSettings

DEFAULT_CONTEXT = 4096  # This applies if neither the model's config nor its settings name a limit.
YARN_TYPES = ("yarn", "deepseek_yarn")


def usable_context(config: dict[str, Any], model: "ModelSettings") -> int:
    """Returns the most tokens in a prompt and its reply: the model's context, or `max_model_len` if that is less."""
    is_vllm = model.engine_name == "vllm"
    overrides = model.engine_kwargs.get("hf_overrides")  # vLLM applies these changes to the config.
    if is_vllm and isinstance(overrides, dict):
        text_config = (config.get("text_config") or {}) | overrides.get("text_config", {})
        config = config | overrides | {"text_config": text_config}
    # vLLM computes the rotary embedding once, so it cannot rescale it as a sequence grows, as transformers does.
    model_context = context_length(config, with_dynamic=not is_vllm)
    limits = [limit for limit in (model.max_model_len, model_context) if limit]
    return min(limits, default=DEFAULT_CONTEXT)


def context_length(config: Mapping[str, Any], *, with_dynamic: bool = True) -> int | None:
    """Returns the text model's context length with any stretching, or None if `config` names no limit.

    `with_dynamic` says whether to count dynamic RoPE scaling, which stretches only as a sequence grows.
    """
    text_config = config.get("text_config") or config
    stated_length = (
        text_config.get("max_position_embeddings")
        or text_config.get("n_positions")
        or config.get("max_position_embeddings")
    )
    if not stated_length:
        return None
    # Gemma 3 alone states a length that includes its linear factor, and nothing else in its config says so.
    model_type = str(text_config.get("model_type") or config.get("model_type"))
    includes_linear_factor = "gemma3" in model_type

    length = stated_length
    for rope in rope_parameters(text_config):
        rope_type = rope.get("rope_type") or rope.get("type")
        factor = rope.get("factor") or 1
        needs_linear_stretch = rope_type == "linear" and not includes_linear_factor
        needs_dynamic_stretch = rope_type == "dynamic" and with_dynamic
        if rope_type in YARN_TYPES:
            # Some configs state the stretched length, and others the length before stretching.
            original_length = rope.get("original_max_position_embeddings") or stated_length
            length = max(length, original_length * factor)
        elif needs_linear_stretch or needs_dynamic_stretch:
            length = max(length, stated_length * factor)
    return int(length)


def rope_parameters(text_config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the config's RoPE parameters: one set for the whole model, or one set for each type of layer."""
    # As in transformers, the older key, "rope_scaling", wins if a config has both.
    parameters = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
    parameters_of_layer_types = [value for value in parameters.values() if isinstance(value, Mapping)]
    return parameters_of_layer_types or [parameters]

"""Builds a model's *miniature*: a small model with the same architecture and random weights.

A *fast path* is raylrl's own quicker way to compute what transformers does, such as packing sequences. It can be
compared with plain transformers on the miniature in a moment, before it is trusted with the real model.

The miniature keeps the size of an attention head, and has at least one layer of each kind. Its attention windows are
short and its soft caps on scores and logits are low, so that they affect a sequence of a few dozen tokens.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from raylrl.errors import first_line
from raylrl.models.weights import auto_class, with_cpu_kernels, without_dropout, without_vision_and_audio

VOCABULARY_SIZE = 384
MAX_HEADS = 4
MAX_WIDTH = 128
MAX_WINDOW = 8
MIN_LAYERS = 2  # Two layers are enough to test that a layer reads the output of the layer below.
MAX_ERROR = 1e-4  # A fast path with a larger error on the miniature is not used.
# A fast path passes if it passes with either seed. With one seed, rounding may make a router choose another expert.
SEEDS = (0, 1)
VECTOR_STD = 0.7  # Norms' weights and biases are drawn with this standard deviation.

# Model families name the same setting differently. Each pattern matches all the names of one setting in a config.
LAYER_COUNT_KEY = re.compile(r"num_hidden_layers|num_layers|n_layers?|depth")
QUERY_HEADS_KEY = re.compile(r"num_attention_heads|num_heads|n_heads?")
KEY_HEADS_KEY = re.compile(r"num_key_value_heads|num_kv_heads")
HIDDEN_SIZE_KEY = re.compile(r"hidden_size|n_embd|d_model|conv_dim|block_dim")
TOKEN_ID_KEY = re.compile(r"token_(id|index)")
# A setting whose name matches one of these patterns is lowered to that pattern's limit.
LIMIT_BY_KEY_PATTERN = {
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|ff_dim)|n_inner|q_lora_rank|out_hidden_size": MAX_WIDTH,
    r"hidden_size_per_layer_input": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|n_group|linear_num_key_heads": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"linear_num_value_heads": MAX_HEADS,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|index_topk": MAX_WINDOW,
    r".*soft_?cap.*": 2.0,
}


def miniature_config(config: Any, vocabulary_size: int = VOCABULARY_SIZE) -> Any:
    """Returns the transformers config of the miniature of a model that has `config`. A miniature is never quantised."""
    settings = json.loads(json.dumps(config.to_dict()))  # This makes every key a string, and every sequence a list.
    settings.pop("quantization_config", None)
    return type(config).from_dict(_shrink_settings(settings, vocabulary_size))


def random_model(config: Any, seed: int = 0) -> Any:
    """Returns a model with random weights, in fp32 on the CPU, with transformers' plain ("eager") attention.

    No weight is left at its initial zero or one, where it would hide a fault.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
        for parameter in model.parameters():
            std = VECTOR_STD if parameter.ndim < 2 else parameter.shape[-1] ** -0.5
            parameter.normal_(std=std)
        # A buffer that is saved with the model, such as a router's bias, is a weight too.
        saved_names = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved_names and buffer.is_floating_point():
                buffer.add_(torch.rand_like(buffer) / 10)
    return with_cpu_kernels(without_dropout(model)).eval()


def fast_path_fault_on_miniature(config: Any, measure_error: Callable[[Any], float]) -> str | None:
    """Returns why a fast path cannot be trusted with a model that has `config`, or None if it can.

    `measure_error` is given the miniature, and returns how far the fast path is from plain transformers on it.
    """
    # transformers' warnings would be about the miniature, which the user knows nothing of.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return _cached_fault(json.dumps(miniature_config(config).to_dict()), measure_error)
    except Exception as error:  # An unknown architecture can fail in any way.
        return f"a small copy of it failed with {type(error).__name__}: {first_line(error)}"
    finally:
        transformers.logging.set_verbosity(verbosity)


@cache
def _cached_fault(config_json: str, measure_error: Callable[[Any], float]) -> str | None:
    """Does the work of `fast_path_fault_on_miniature`. The config is given as JSON, so that it can be a cache's key."""
    for seed in SEEDS:
        config = AutoConfig.for_model(**json.loads(config_json))
        miniature = without_vision_and_audio(random_model(config, seed))
        with torch.device("cpu"):
            error = measure_error(miniature)
        if error <= MAX_ERROR:
            return None
    return f"a small copy of it was off by {error:.1g} from plain transformers"


def _shrink_settings(settings: dict[str, Any], vocabulary_size: int) -> dict[str, Any]:
    """Returns the miniature's config for a model's config, both as dictionaries. Nested configs are shrunk too."""
    shrunk, layer_count = _with_fewer_layers(settings)
    for key, value in shrunk.items():
        if key == "per_layer_config" and value:
            shrunk[key] = {}
            for layer_number, layer_settings in value.items():
                if int(layer_number) < layer_count:
                    shrunk[key][layer_number] = _shrink_settings(layer_settings, vocabulary_size)
        elif isinstance(value, dict) and key.endswith("_config"):
            shrunk[key] = _shrink_settings(value, vocabulary_size)
        elif TOKEN_ID_KEY.search(key) and isinstance(value, list):
            shrunk[key] = [token_id % vocabulary_size for token_id in value]
        elif TOKEN_ID_KEY.search(key) and value is not None:
            shrunk[key] = value % vocabulary_size
        elif isinstance(value, bool) or not isinstance(value, int | float):
            continue
        elif key.startswith("vocab_size"):
            shrunk[key] = vocabulary_size
        elif LAYER_COUNT_KEY.fullmatch(key):
            shrunk[key] = layer_count
        else:
            shrunk[key] = _lowered_value(key, value, settings)

    if settings.get("mamba_d_head") and _first_value(settings, HIDDEN_SIZE_KEY):
        # A Mamba layer's heads must fill its inner width exactly.
        inner_width = shrunk.get("mamba_d_ssm") or shrunk["mamba_expand"] * shrunk["hidden_size"]
        shrunk["mamba_n_heads"] = inner_width // settings["mamba_d_head"]
    return shrunk


def _with_fewer_layers(settings: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Returns a copy of the settings with every per-layer list shortened, and the miniature's number of layers."""
    shrunk = dict(settings)
    full_layer_count = _first_value(settings, LAYER_COUNT_KEY)
    # A list with one entry for each layer is taken to describe the layers, unless it is a list of tokens.
    per_layer_lists = {}
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == full_layer_count and "token" not in key:
            per_layer_lists[key] = value

    layer_count = 0
    if isinstance(full_layer_count, int):
        layer_count = min(_layers_with_every_kind(list(per_layer_lists.values())), full_layer_count)
    for key, per_layer_list in per_layer_lists.items():
        shrunk[key] = per_layer_list[:layer_count]

    # In some models, later layers reuse the keys and values of earlier layers. The miniature's layers are then doubled,
    # and its second half reuses the keys and values of its first half.
    if settings.get("num_kv_shared_layers") and (full_layer_count or 0) >= 2 * layer_count:
        for key in per_layer_lists:
            shrunk[key] = shrunk[key] * 2
        shrunk["num_kv_shared_layers"] = layer_count
        layer_count *= 2
    return shrunk, layer_count


def _layers_with_every_kind(per_layer_lists: list[list[Any]]) -> int:
    """Returns how many of the first layers it takes to have every kind of layer, and `MIN_LAYERS` at least."""
    layer_kinds = [repr(layer_entries) for layer_entries in zip(*per_layer_lists, strict=True)]
    layer_count = MIN_LAYERS
    for kind in layer_kinds:
        layer_count = max(layer_count, layer_kinds.index(kind) + 1)
    return layer_count


def _lowered_value(key: str, value: float, settings: dict[str, Any]) -> float:
    """Returns the miniature's value for one number among the full model's `settings`. Most numbers stay as they are."""
    query_heads = _first_value(settings, QUERY_HEADS_KEY)
    if QUERY_HEADS_KEY.fullmatch(key):
        return min(value, MAX_HEADS)
    if KEY_HEADS_KEY.fullmatch(key):
        # If the model's query heads share key heads, so must the miniature's.
        most_key_heads = MAX_HEADS if value == query_heads else MAX_HEADS // 2
        return min(value, most_key_heads)
    if HIDDEN_SIZE_KEY.fullmatch(key):
        if settings.get("head_dim") or not query_heads:
            return min(value, MAX_WIDTH)
        head_size = value // query_heads  # The config states no size for a head, so the hidden size must preserve it.
        return min(value, head_size * MAX_HEADS)
    for key_pattern, limit in LIMIT_BY_KEY_PATTERN.items():
        if re.fullmatch(key_pattern, key):
            return min(value, limit)
    return value


def _first_value(settings: dict[str, Any], key_pattern: re.Pattern[str]) -> Any:
    """Returns the value of the first setting whose name matches the pattern, or None."""
    for key, value in settings.items():
        if key_pattern.fullmatch(key):
            return value
    return None

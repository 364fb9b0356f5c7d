"""A model's twin: a small random model of the same architecture, on which a fast path can be tried in a moment.

It keeps the size of a head, and one layer of each kind. Its windows are short and its soft caps low, so that a few
dozen tokens feel them.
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
from raylrl.models.weights import auto_class, with_cpu_kernels, without_dropout, without_towers

VOCABULARY, HEADS, WIDTH, WINDOW = 384, 4, 128, 8
MAX_ERROR = 1e-4
DEPTH = re.compile(r"num_hidden_layers|num_layers|n_layers?|depth")
QUERY_HEADS = re.compile(r"num_attention_heads|num_heads|n_heads?")
HIDDEN = re.compile(r"hidden_size|n_embd|d_model|conv_dim|block_dim")
# Any setting whose name matches is lowered to this.
LIMITS = {
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|ff_dim)|n_inner|q_lora_rank|out_hidden_size": WIDTH,
    r"hidden_size_per_layer_input": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|n_group|linear_num_key_heads": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"linear_num_value_heads": HEADS,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|index_topk": WINDOW,
    r".*soft_?cap.*": 2.0,
}


def twin_config(config: Any, vocabulary: int = VOCABULARY) -> Any:
    whole = json.loads(json.dumps(config.to_dict()))
    shrunk = _shrunk({key: it for key, it in whole.items() if key != "quantization_config"}, vocabulary)
    return type(config).from_dict(shrunk)


def random_model(config: Any, seed: int = 0) -> Any:
    """In fp32 on the CPU, with explicit attention. No tensor is left at zero or one, where it would hide a fault."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
        for tensor in model.parameters():
            tensor.normal_(std=0.7 if tensor.ndim < 2 else tensor.shape[-1] ** -0.5)
        saved = model.state_dict().keys()
        for name, tensor in model.named_buffers():
            if name in saved and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 10)
    return with_cpu_kernels(without_dropout(model)).eval()


def twin_fault(config: Any, error_of: Callable[[Any], float]) -> str | None:
    """Why a fast path cannot be trusted with this model, or None. `error_of` gives its error on a twin."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its advice would be about the twin, which the user knows nothing of.
    try:
        return _fault(json.dumps(twin_config(config).to_dict()), error_of)
    except Exception as error:  # An unknown architecture can fail in any way.
        return f"a small copy of it failed with {type(error).__name__}: {first_line(error)}"
    finally:
        transformers.logging.set_verbosity(level)


@cache
def _fault(config_json: str, error_of: Callable[[Any], float]) -> str | None:
    for seed in range(2):  # Rounding may tip a router's choice on one twin. A real fault shows on both.
        twin = without_towers(random_model(AutoConfig.for_model(**json.loads(config_json)), seed))
        with torch.device("cpu"):
            if (error := error_of(twin)) <= MAX_ERROR:
                return None
    return f"a small copy of it was off by {error:.1g} from plain transformers"


def _shrunk(config: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """`config` is one model's settings, with those of any models within it."""
    depth, heads, hidden = (
        next((it for key, it in config.items() if pattern.fullmatch(key)), None)
        for pattern in (DEPTH, QUERY_HEADS, HIDDEN)
    )
    by_layer = {
        key: it for key, it in config.items() if isinstance(it, list) and len(it) == depth and "token" not in key
    }
    layers = _fewest_layers(list(by_layer.values()), depth) if isinstance(depth, int) else 0
    shrunk = {key: it[:layers] if key in by_layer else it for key, it in config.items()}
    if config.get("num_kv_shared_layers") and (depth or 0) >= 2 * layers:  # The later half reads the first's keys.
        shrunk |= {key: shrunk[key] * 2 for key in by_layer} | {"num_kv_shared_layers": layers}
        layers *= 2
    for key, value in shrunk.items():
        if key == "per_layer_config" and value:
            shrunk[key] = {layer: _shrunk(it, vocabulary) for layer, it in value.items() if int(layer) < layers}
        elif isinstance(value, dict) and key.endswith("_config"):
            shrunk[key] = _shrunk(value, vocabulary)
        elif re.search(r"token_(id|index)", key) and value is not None:
            shrunk[key] = [it % vocabulary for it in value] if isinstance(value, list) else value % vocabulary
        elif isinstance(value, bool) or not isinstance(value, int | float):
            continue
        elif key.startswith("vocab_size"):
            shrunk[key] = vocabulary
        elif DEPTH.fullmatch(key):
            shrunk[key] = layers
        elif QUERY_HEADS.fullmatch(key):
            shrunk[key] = min(value, HEADS)
        elif key in ("num_key_value_heads", "num_kv_heads"):
            shrunk[key] = min(value, HEADS if value == heads else HEADS // 2)
        elif HIDDEN.fullmatch(key):
            shrunk[key] = min(value, WIDTH if config.get("head_dim") or not heads else value // heads * HEADS)
        elif limit := next((it for pattern, it in LIMITS.items() if re.fullmatch(pattern, key)), None):
            shrunk[key] = min(value, limit)
    if config.get("mamba_d_head") and hidden:  # Its heads must fill the expanded width.
        shrunk["mamba_n_heads"] = (
            shrunk.get("mamba_d_ssm") or shrunk["mamba_expand"] * shrunk["hidden_size"]
        ) // config["mamba_d_head"]
    return shrunk


def _fewest_layers(by_layer: list[list[Any]], depth: int) -> int:
    """How many of the first layers have every kind among them, and two at least, so that one reads another's output."""
    kinds = [repr(it) for it in zip(*by_layer, strict=True)]
    return min(max([2, *(kinds.index(it) + 1 for it in kinds)]), depth)

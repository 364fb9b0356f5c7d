"""Which models can compute a shared prefix once, in the learner and in the transformers engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# In these, tokens meet only in plain causal attention, and the logits are a plain projection.
PACKABLE = ("llama", "mistral", "qwen2", "qwen3")


def sharing_obstacle(config: Any) -> str | None:
    """Why such a model's sequences cannot share a prefix, or None."""
    if config.model_type not in PACKABLE:
        return f"tree packing serves {', '.join(PACKABLE)}, and this is {config.model_type}"
    layer_types = getattr(config, "layer_types", None)
    if "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None):
        return "it has sliding-window attention"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its rotary embedding depends on the sequence's length"
    return None


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """The length of their common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length

"""torch.compile with the settings that the learner needs, so that one graph serves micro-batches of every length."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Takes a function and returns its compiled version. `compile_for_any_size` is one, and tests pass others."""

MAX_GRAPHS = 64
"""The most graphs that one function may be compiled to. Each kind of layer and each shape of norm needs its own.

By default torch would allow 8, and would then run the function uncompiled, without an error.
"""


def compile_for_any_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function`, compiled for inputs of varying sizes."""
    compiled_function = torch.compile(function, dynamic=True)

    def call_with_settings(*arguments: Any, **options: Any) -> Any:
        # torch keeps its compiler's settings for each thread, and on a GPU gradient checkpointing calls the function
        # again from autograd's own thread. So the settings are applied around every call.
        with (
            # Floats stay constants, because FlexAttention cannot compile a soft cap that is a variable.
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, specialize_float=True),
            # With "duck shapes", two sizes that happen to be equal in the first call would have to stay equal.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled_function(*arguments, **options)

    return call_with_settings

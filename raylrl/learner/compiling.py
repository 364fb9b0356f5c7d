"""torch.compile, as the learner uses it: one graph serves packs of every length."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
# For one function. Each kind of layer and each shape of norm has a graph of its own. torch would allow 8, and then run
# the function uncompiled without an error.
MAX_GRAPHS = 64


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch keeps its compiler's settings for each thread, so they are set around every call.

    On a GPU, gradient checkpointing calls the function again from autograd's own thread.
    """
    fused = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **options: Any) -> Any:
        # Floats stay constants, as FlexAttention cannot compile a soft cap that is a variable. Without duck shapes, two
        # sizes that happen to be equal in the first call need not be equal in later ones.
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, specialize_float=True),
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return fused(*arguments, **options)

    return call

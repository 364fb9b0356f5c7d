"""Measures how evenly the routers of a mixture-of-experts model spread a step's tokens over its experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.models.architecture import Architecture


class ExpertLoad:
    """Counts the tokens that each expert gets. For a model without experts, it does nothing."""

    def __init__(self, model: Any, architecture: Architecture, device: torch.device) -> None:
        # Each layer that has experts has one module that holds all of them.
        self._layers = [model.get_submodule(name) for name in architecture.expert_modules]
        self._counts = torch.zeros(len(self._layers), architecture.experts_in_layer, device=device)  # [layers, experts]

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts the tokens that are routed within this context.

        Put only the forward pass in it, because gradient checkpointing routes the same tokens again in the backward.
        """
        with ExitStack() as hooks:
            for layer_counts, layer in zip(self._counts, self._layers, strict=True):
                hook = layer.register_forward_pre_hook(partial(_count_routed_tokens, layer_counts), with_kwargs=True)
                hooks.enter_context(hook)  # The hook is removed as the stack closes.
            yield

    def take_metrics(self) -> dict[str, float]:
        """Returns the metrics of all the learner's processes since the last call. Every process must call this.

        `expert_load_max` is the busiest expert's count of tokens divided by the mean count, averaged over the layers.
        `experts_idle` is the share of experts that got no token.
        """
        if self._counts.numel() == 0:
            return {}
        counts = self._counts.clone()
        self._counts.zero_()
        dist.all_reduce(counts)
        if not counts.any():  # Some models pass no expert indices to those modules, so the hooks count nothing.
            return {}
        return {
            "expert_load_max": (counts.amax(1) / counts.mean(1)).mean().item(),
            "experts_idle": (counts == 0).float().mean().item(),
        }


def _count_routed_tokens(counts: Tensor, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Adds a call's tokens to `counts`, [experts]. The call's first tensor of integers holds the chosen experts."""
    for argument in (*arguments, *options.values()):
        if isinstance(argument, Tensor) and not argument.is_floating_point():
            chosen_experts = argument.flatten()
            # Some models also route to experts that compute nothing. Those are numbered after the real ones.
            is_real = chosen_experts < len(counts)
            counts.index_add_(0, chosen_experts.clamp(max=len(counts) - 1), is_real.float())
            return

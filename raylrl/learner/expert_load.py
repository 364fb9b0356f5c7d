"""How evenly a mixture's routers spread a step's tokens over its experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.models.architecture import Architecture


class ExpertLoad:
    def __init__(self, model: Any, architecture: Architecture, device: torch.device) -> None:
        self._layers = [model.get_submodule(it) for it in architecture.experts]
        self._counts = torch.zeros(len(self._layers), architecture.experts_in_layer, device=device)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Put it around a forward pass alone, as gradient checkpointing routes the same tokens again."""
        with ExitStack() as hooks:
            for counts, layer in zip(self._counts, self._layers, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_count, counts), with_kwargs=True))
            yield

    def take_metrics(self) -> dict[str, float]:
        """Over all ranks, since the last call. The busiest expert's load is in even shares, and the mean of layers."""
        if not self._counts.numel():
            return {}
        counts = self._counts.clone()
        self._counts.zero_()
        dist.all_reduce(counts)
        if not counts.any():  # This family does not tell its experts which of them were chosen.
            return {}
        return {
            "expert_load_max": (counts.amax(1) / counts.mean(1)).mean().item(),
            "experts_idle": (counts == 0).float().mean().item(),
        }


def _count(counts: Tensor, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    given = (*arguments, *options.values())
    chosen = next((it for it in given if isinstance(it, Tensor) and not it.is_floating_point()), None)
    if chosen is not None:
        routed = chosen.flatten()  # Some families also route to experts that compute nothing, after the real ones.
        counts.index_add_(0, routed.clamp(max=len(counts) - 1), (routed < len(counts)).float())

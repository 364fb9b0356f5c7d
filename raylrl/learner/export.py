"""Gathers a learner's weights for an export. Every rank calls these, and only rank 0 keeps or writes them."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.config.models import ModelSettings
from raylrl.learner.zero import ZeroModel
from raylrl.models.export import export_dtype, write_model


def export(model: ZeroModel, name: str, settings: ModelSettings, destination: str | Path, **facts: object) -> None:
    weights = whole_weights(model, export_dtype(settings, model.dtype))
    if dist.get_rank() == 0:
        write_model(weights, name, settings, destination, **facts)


def whole_weights(model: ZeroModel, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {}
    for name in model.shapes:
        whole = model.master_weight(name)
        if dist.get_rank() == 0:
            weights[name] = whole.to("cpu", dtype, copy=True)
    return weights

"""One rank's part in saving and restoring a model with its optimiser, and in exporting its weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.config.models import ModelSettings
from raylrl.errors import StorageError
from raylrl.filesystem import Store
from raylrl.learner.zero import ZeroModel
from raylrl.models.export import export_dtype, write_model
from raylrl.store import shards
from raylrl.store.checkpoints import Kind, SavedModel, Shard
from raylrl.store.shards import Slice

MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")
MEMORY_SHARE = 0.5


def snapshot(model: ZeroModel, place: str, *, free_bytes: float = math.inf) -> Callable[[], SavedModel]:
    """Copies this rank's share to host memory. The function that it returns writes that, in any thread.

    If the copy would take too much of the `free_bytes` that this rank may use, the writing is done now.
    """
    moving = [it for it in model.fragments() if model.updates_of(it)]
    slices: dict[Kind, list[Slice]] = {"weights": [it.slice_of(it.holder) for it in model.fragments()]}
    slices |= {kind: [it.slice_of(model.adam_state(it)[kind]) for it in moving] for kind in MOMENTS}
    slices = {kind: _own(each, is_shared=model.stage == 0) for kind, each in slices.items()}
    slices["reference"] = _own(model.reference_slices(), is_shared=model.stage < 3)
    saved = SavedModel(
        dtype=str(model.dtype).removeprefix("torch."),
        shapes=model.shapes,
        updates={it.name: model.updates_of(it) for it in moving},
        parts=[],
    )
    files = chain.from_iterable(shards.encoded(kind, dist.get_rank(), each) for kind, each in slices.items())

    def write(files: Iterable[tuple[Shard, bytes]]) -> SavedModel:
        store = Store(place)
        return saved.replace(parts=[shards.write(store, *it) for it in files])

    size = sum(it.values.nbytes for each in slices.values() for it in each)
    if size > MEMORY_SHARE * free_bytes:
        outcome = Future[SavedModel]()
        try:
            outcome.set_result(write(files))
        except StorageError as error:
            outcome.set_exception(error)
        return outcome.result
    copied = list(files)
    return lambda: write(_released(copied))


@torch.no_grad()
def restore(model: ZeroModel, place: str, saved: SavedModel, *, with_reference: bool = False) -> None:
    store, fragments = Store(place), model.fragments()
    shards.fill(store, saved.parts, "weights", [it.slice_of(it.holder) for it in fragments])
    moving = [it for it in fragments if it.name in saved.updates]
    for fragment in moving:
        model.adam_state(fragment)["step"].fill_(saved.updates[fragment.name])
    for kind in MOMENTS:
        shards.fill(store, saved.parts, kind, [it.slice_of(model.adam_state(it)[kind]) for it in moving])
    model.adopt_master_weights()
    if with_reference:
        model.keep_reference()
    if with_reference and any(it.kind == "reference" for it in saved.parts):  # A fork may be the first to need one.
        shards.fill(store, saved.parts, "reference", model.reference_slices())


def _own(slices: list[Slice], *, is_shared: bool) -> list[Slice]:
    """The slices that this rank writes. If every rank has the whole tensors, each takes an equal part of them."""
    if not is_shared:
        return slices
    rank, ranks = dist.get_rank(), dist.get_world_size()
    bounds = ((it, len(it.values) * rank // ranks, len(it.values) * (rank + 1) // ranks) for it in slices)
    return [Slice(it.name, low, it.values[low:high]) for it, low, high in bounds]


def _released(files: list[tuple[Shard, bytes]]) -> Iterator[tuple[Shard, bytes]]:
    while files:
        yield files.pop(0)


def export(model: ZeroModel, name: str, settings: ModelSettings, destination: str | Path, **metadata: object) -> None:
    """Every rank calls it, as the weights must be gathered, and only rank 0 writes."""
    weights = whole_weights(model, export_dtype(settings, model.dtype))
    if dist.get_rank() == 0:
        write_model(weights, name, settings, destination, **metadata)


def whole_weights(model: ZeroModel, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {}
    for name in model.shapes:
        whole = model.master_weight(name)
        if dist.get_rank() == 0:
            weights[name] = whole.to("cpu", dtype, copy=True)
    return weights

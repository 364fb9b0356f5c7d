"""One rank's part in saving a model with its optimizer, in restoring it, and in exporting its weights.

A *rank* is one of a learner's processes. A checkpoint stores four kinds of tensor: the fp32 master weights, Adam's two
moments, and the reference weights of the KL penalty. Each rank saves *slices*, which are runs of the elements of named
tensors. As each slice records where it belongs, a checkpoint can be restored by any number of ranks, at any ZeRO stage.

A *fragment* is the part of one tensor's master weights that this rank's optimizer holds. A *shard* is one file of a
checkpoint, and a `SavedModel` lists its shards as `parts`. Its `updates` has Adam's step count for each tensor. A
checkpoint's folder is on disk or in a bucket.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.config.models import ModelSettings
from raylrl.errors import StorageError
from raylrl.filesystem import Store
from raylrl.learner.zero import Fragment, ZeroModel
from raylrl.models.export import export_dtype, write_export
from raylrl.store import shards
from raylrl.store.checkpoints import SavedModel, Shard, ShardKind
from raylrl.store.shards import Slice

MOMENTS: tuple[ShardKind, ...] = ("exp_avg", "exp_avg_sq")  # These are torch's names for Adam's two moments.
MEMORY_SHARE = 0.5  # A copy that waits to be written may take this share of the rank's free host memory.

EncodedFile = tuple[Shard, bytes]
"""The description of one file of a checkpoint, and the file's content."""


def take_snapshot(
    model: ZeroModel, checkpoint_folder: str, *, free_bytes: float = math.inf
) -> Callable[[], SavedModel]:
    """Copies this rank's share of a checkpoint to host memory, and returns a function that writes the copy.

    That function may be called in any thread, while training goes on, and returns a description of what it saved. If
    the copy would take too much of `free_bytes`, the files are written now, and the function only reports the outcome.
    """
    fragments = model.fragments()
    updated_fragments = [fragment for fragment in fragments if model.update_count_of(fragment)]
    slices_by_kind = _slices_to_save(model, fragments, updated_fragments)
    description = SavedModel(
        dtype=str(model.dtype).removeprefix("torch."),
        shapes=model.trained_shapes,
        updates={fragment.name: model.update_count_of(fragment) for fragment in updated_fragments},
        parts=[],
    )

    def write(files: Iterable[EncodedFile]) -> SavedModel:
        store = Store(checkpoint_folder)
        written_parts = [shards.write(store, shard, content) for shard, content in files]
        return description.replace(parts=written_parts)

    total_bytes = 0
    for slices in slices_by_kind.values():
        total_bytes += sum(tensor_slice.values.nbytes for tensor_slice in slices)
    if total_bytes <= MEMORY_SHARE * free_bytes:
        copied_files = list(_encoded_files(slices_by_kind))
        return lambda: write(_taken_one_by_one(copied_files))

    outcome: Future[SavedModel] = Future()  # This only stores a result or an error, which `outcome.result()` gives.
    try:
        outcome.set_result(write(_encoded_files(slices_by_kind)))
    except StorageError as error:  # The returned function raises it, just as it would if it did the writing itself.
        outcome.set_exception(error)
    return outcome.result


def _slices_to_save(
    model: ZeroModel, fragments: list[Fragment], updated_fragments: list[Fragment]
) -> dict[ShardKind, list[Slice]]:
    """Returns views of what this rank saves, by kind. Adam has moments only for the fragments that it has updated."""
    slices_by_kind: dict[ShardKind, list[Slice]] = {"weights": [fragment.master_weights() for fragment in fragments]}
    for moment in MOMENTS:
        slices_by_kind[moment] = _moment_slices(model, updated_fragments, moment)
    if model.zero_stage == 0:  # Every rank has all of the optimizer's state.
        slices_by_kind = {kind: _equal_share(slices) for kind, slices in slices_by_kind.items()}

    slices_by_kind["reference"] = model.reference_slices()
    if model.zero_stage < 3:  # Every rank has the whole reference.
        slices_by_kind["reference"] = _equal_share(slices_by_kind["reference"])
    return slices_by_kind


def _moment_slices(model: ZeroModel, fragments: list[Fragment], moment: ShardKind) -> list[Slice]:
    """Returns a view of one of Adam's moments for each fragment.

    One tensor of Adam's state may span many fragments, and `view_in` picks out the elements of one.
    """
    return [fragment.view_in(model.adam_state(fragment)[moment]) for fragment in fragments]


def _equal_share(whole_tensors: list[Slice]) -> list[Slice]:
    """Returns this rank's part of tensors that every rank has whole, so that the ranks share the writing."""
    rank = dist.get_rank()
    rank_count = dist.get_world_size()
    parts = []
    for whole in whole_tensors:
        start = len(whole.values) * rank // rank_count
        end = len(whole.values) * (rank + 1) // rank_count
        parts.append(Slice(whole.name, start, whole.values[start:end]))
    return parts


def _encoded_files(slices_by_kind: dict[ShardKind, list[Slice]]) -> Iterator[EncodedFile]:
    """Yields the checkpoint's files. Each file's content is copied from the tensors only as it is asked for."""
    for kind, slices in slices_by_kind.items():
        yield from shards.serialize_slices(kind, dist.get_rank(), slices)


def _taken_one_by_one(files: list[EncodedFile]) -> Iterator[EncodedFile]:
    """Yields each file and removes it from the list, so that its memory is freed once it has been written."""
    while files:
        yield files.pop(0)


@torch.no_grad()
def restore_checkpoint(
    model: ZeroModel, checkpoint_folder: str, saved: SavedModel, *, with_reference: bool = False
) -> None:
    """Loads this rank's part of the checkpoint at `checkpoint_folder` into the model and its optimizer."""
    store = Store(checkpoint_folder)
    fragments = model.fragments()
    shards.load_into_slices(store, saved.parts, "weights", [fragment.master_weights() for fragment in fragments])

    updated_fragments = [fragment for fragment in fragments if fragment.name in saved.updates]
    for fragment in updated_fragments:
        model.adam_state(fragment)["step"].fill_(saved.updates[fragment.name])
    for moment in MOMENTS:
        shards.load_into_slices(store, saved.parts, moment, _moment_slices(model, updated_fragments, moment))
    model.copy_master_weights_to_model()

    if with_reference:
        # This makes the restored weights the reference. They stay so if the checkpoint has no reference, as when a run
        # with a KL penalty is started from the checkpoint of a run without one.
        model.store_reference_weights()
        if any(part.kind == "reference" for part in saved.parts):
            shards.load_into_slices(store, saved.parts, "reference", model.reference_slices())


def export_model(
    model: ZeroModel, name: str, settings: ModelSettings, destination: str | Path, **metadata: object
) -> None:
    """Writes the model as a Hugging Face folder. Every rank must call this, to gather the weights. Rank 0 writes."""
    weights = gather_weights_on_rank_0(model, export_dtype(settings, model.dtype))
    if dist.get_rank() == 0:
        write_export(weights, name, settings, destination, **metadata)


def gather_weights_on_rank_0(model: ZeroModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns a CPU copy of each trained tensor on rank 0, and nothing on the others. Every rank must call this."""
    weights = {}
    for name in model.trained_shapes:
        whole_tensor = model.whole_master_weight(name)
        if dist.get_rank() == 0:
            weights[name] = whole_tensor.to("cpu", dtype, copy=True)
    return weights

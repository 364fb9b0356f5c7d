"""Writes and reads a model's tensors in a checkpoint, as safetensors files that are called shards.

Each rank (process) of a learner holds only some elements of each tensor, and writes those as slices of the flattened
tensor. For every shard, checkpoint.json has a *record* that says which elements of which tensors the file holds. So a
run can resume with another number of ranks: each rank reads the elements that it needs, from whichever files have them.

A shard's *kind* says whether it holds the trained weights, one of Adam's two moments, or the KL reference's weights.
A record's `spans` give, for each tensor, the first element that the shard holds and the number of elements.
A `Store` is the folder, on a disk or in a bucket, that holds one model's shards.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from raylrl.errors import DamagedCheckpoint
from raylrl.filesystem import Store, retry_storage
from raylrl.liveness import STORAGE_WORK, record_progress
from raylrl.store.checkpoints import Shard, ShardKind

SHARD_BYTES = 2**27
"""The most bytes of tensors in one shard. A single slice that is larger than this gets a shard to itself."""


class Slice(NamedTuple):
    """Consecutive elements of one flattened tensor."""

    name: str
    """The tensor's name."""
    start: int
    """The index of the slice's first element in the flattened tensor."""
    values: Tensor
    """Shape: [elements]."""


def serialize_slices(kind: ShardKind, rank: int, slices: Iterable[Slice]) -> Iterator[tuple[Shard, bytes]]:
    """Serializes one rank's slices into shards, and yields each shard's record together with the bytes of its file.

    The bytes are a copy of the tensors, so training can go on while they are written.
    """
    for shard_number, shard_slices in enumerate(_grouped_into_shards(slices)):
        tensors = {}
        spans = {}
        for tensor_slice in shard_slices:
            tensors[tensor_slice.name] = tensor_slice.values.detach().cpu()
            element_count = len(tensor_slice.values)
            spans[tensor_slice.name] = (tensor_slice.start, element_count)
        content = safetensors.torch.save(tensors)  # This returns bytes, and writes no file.
        file_name = f"{kind}-{rank}-{shard_number}.safetensors"
        yield Shard(file=file_name, kind=kind, spans=spans, size=len(content)), content


def write(store: Store, shard: Shard, content: bytes) -> Shard:
    """Writes one shard, and returns its record with the checksum added."""
    store.write(shard.file, content)
    _report_progress()
    return shard.replace(crc32=zlib.crc32(content))


def load_into_slices(store: Store, shards: Sequence[Shard], kind: ShardKind, targets: Iterable[Slice]) -> None:
    """Overwrites the values of each slice in `targets`, in place, with the stored values of this `kind`.

    Raises `DamagedCheckpoint` if the shards lack any element of a target.

    Only the shards that hold some of the targets' elements are read, one at a time.
    """
    targets_by_name = defaultdict(list)
    unfilled_counts: dict[str, int] = defaultdict(int)  # By tensor, how many elements have yet to be copied.
    for target in targets:
        targets_by_name[target.name].append(target)
        unfilled_counts[target.name] += len(target.values)

    for shard in shards:
        if shard.kind != kind:
            continue
        stored_tensors = None  # The file is read only once a target is found to overlap it.
        for name, (stored_start, stored_count) in shard.spans.items():
            for target in targets_by_name[name]:
                # These bounds of the overlap are indices into the whole flattened tensor.
                start = max(stored_start, target.start)
                end = min(stored_start + stored_count, target.start + len(target.values))
                if start >= end:
                    continue
                if stored_tensors is None:
                    stored_tensors = _read(store, shard)
                stored_values = stored_tensors[name][start - stored_start : end - stored_start]
                target.values[start - target.start : end - target.start] = stored_values
                del stored_values  # This view would keep the shard's tensor in memory while the next shard is read.
                unfilled_counts[name] -= end - start

    for name, unfilled_count in unfilled_counts.items():
        if unfilled_count:
            raise DamagedCheckpoint(f"it lacks the {kind} of {name}")


def _read(store: Store, shard: Shard) -> dict[str, Tensor]:
    """Returns the shard's slices by their tensors' names. Raises if the file does not match its checksum."""
    read_with_retries = retry_storage(store.read)
    content = read_with_retries(shard.file)
    _report_progress()
    if zlib.crc32(content) != shard.crc32:
        raise DamagedCheckpoint(f"{shard.file} does not match its checksum")
    return safetensors.torch.load(content)


def _report_progress() -> None:
    """Counts one more file as written or read.

    Whoever waits for this process polls the count, and so can tell slow storage from a process that hangs.
    """
    record_progress(STORAGE_WORK)


def _grouped_into_shards(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    """Yields the slices that are not empty, in their order, in groups of up to `SHARD_BYTES`."""
    group: list[Slice] = []
    group_bytes = 0
    for tensor_slice in slices:
        if len(tensor_slice.values) == 0:
            continue
        if group and group_bytes + tensor_slice.values.nbytes > SHARD_BYTES:
            yield group
            group = []
            group_bytes = 0
        group.append(tensor_slice)
        group_bytes += tensor_slice.values.nbytes
    if group:
        yield group

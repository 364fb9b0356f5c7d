"""Writes and reads a model's tensors in a checkpoint, as safetensors files that are called shards.

A shard holds slices of flattened tensors, and the checkpoint records which elements each shard has. So any number of
learner ranks can read what any other number has written. A shard's kind says whether it holds weights, one of Adam's
moments, or the KL reference.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from safetensors.torch import load, save
from torch import Tensor

from raylrl.errors import DamagedCheckpoint
from raylrl.filesystem import Store, retry_storage
from raylrl.liveness import STORAGE, tick
from raylrl.store.checkpoints import Kind, Shard

SHARD_BYTES = 2**27
"""A shard is no larger than this, unless it holds a single slice that is."""


class Slice(NamedTuple):
    """Consecutive elements of one flattened tensor."""

    name: str
    """The tensor's name."""
    start: int
    """The index of the slice's first element in the flattened tensor."""
    values: Tensor
    """Shape: [elements]."""


def encoded(kind: Kind, rank: int, slices: Iterable[Slice]) -> Iterator[tuple[Shard, bytes]]:
    """Yields the record and the content of each shard that holds one rank's slices.

    The content is a copy, so training can go on while it is written.
    """
    for number, group in enumerate(_grouped_into_shards(slices)):
        content = save({piece.name: piece.values.detach().cpu() for piece in group})
        spans = {piece.name: (piece.start, len(piece.values)) for piece in group}
        yield Shard(file=f"{kind}-{rank}-{number}.safetensors", kind=kind, spans=spans, size=len(content)), content


def write(store: Store, shard: Shard, content: bytes) -> Shard:
    """Writes one shard, and returns its record with the checksum added."""
    store.write(shard.file, content)
    tick(STORAGE)  # This shows whoever watches for a hang that the process is making progress.
    return shard.replace(crc32=zlib.crc32(content))


def fill(store: Store, shards: Sequence[Shard], kind: Kind, targets: Iterable[Slice]) -> None:
    """Copies the stored values of this kind into each of the `targets`. Raises if the shards lack any of them.

    Only the shards that hold some of the targets' elements are read, one at a time.
    """
    targets_by_name = defaultdict(list)
    unfilled_counts: dict[str, int] = defaultdict(int)
    for target in targets:
        targets_by_name[target.name].append(target)
        unfilled_counts[target.name] += len(target.values)

    for shard in shards:
        if shard.kind != kind:
            continue
        stored_tensors = None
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
                del stored_values  # As a view, it would keep this shard in memory while the next one is read.
                unfilled_counts[name] -= end - start

    for name, unfilled_count in unfilled_counts.items():
        if unfilled_count:
            raise DamagedCheckpoint(f"it lacks the {kind} of {name}")


def _read(store: Store, shard: Shard) -> dict[str, Tensor]:
    """Returns the shard's slices by their tensors' names. Raises if the file does not match its checksum."""
    read_with_retries = retry_storage(store.read)
    content = read_with_retries(shard.file)
    tick(STORAGE)
    if zlib.crc32(content) != shard.crc32:
        raise DamagedCheckpoint(f"{shard.file} does not match its checksum")
    return load(content)


def _grouped_into_shards(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    """Yields the slices that are not empty, in their order, in groups of up to `SHARD_BYTES`."""
    group: list[Slice] = []
    group_bytes = 0
    for piece in slices:
        if len(piece.values) == 0:
            continue
        if group and group_bytes + piece.values.nbytes > SHARD_BYTES:
            yield group
            group = []
            group_bytes = 0
        group.append(piece)
        group_bytes += piece.values.nbytes
    if group:
        yield group

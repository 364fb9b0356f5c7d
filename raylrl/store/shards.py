"""A model's tensors in a checkpoint: safetensors files of flat slices, which any number of ranks can write or read."""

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


class Slice(NamedTuple):
    """A run of a flattened tensor's elements. values: [count]."""

    name: str
    start: int
    values: Tensor


def encoded(kind: Kind, rank: int, slices: Iterable[Slice]) -> Iterator[tuple[Shard, bytes]]:
    """The bytes are a copy, so training can go on while they are written."""
    for number, group in enumerate(_grouped(slices)):
        content = save({it.name: it.values.detach().cpu() for it in group})
        spans = {it.name: (it.start, len(it.values)) for it in group}
        yield Shard(file=f"{kind}-{rank}-{number}.safetensors", kind=kind, spans=spans, size=len(content)), content


def write(store: Store, shard: Shard, content: bytes) -> Shard:
    store.write(shard.file, content)
    tick(STORAGE)
    return shard.model_copy(update={"crc32": zlib.crc32(content)})


def fill(store: Store, shards: Sequence[Shard], kind: Kind, targets: Iterable[Slice]) -> None:
    """Copies into each of `targets`. Only the files that hold some of them are read, one at a time."""
    wanted, missing = defaultdict(list), defaultdict[str, int](int)
    for target in targets:
        wanted[target.name].append(target)
        missing[target.name] += len(target.values)
    for shard in (it for it in shards if it.kind == kind):
        tensors = None
        for name, (start, count) in shard.spans.items():
            for target in wanted[name]:
                low, high = max(start, target.start), min(start + count, target.start + len(target.values))
                if low < high:
                    tensors = tensors or _read(store, shard)
                    target.values[low - target.start : high - target.start] = tensors[name][low - start : high - start]
                    missing[name] -= high - low
    if lacking := [name for name, count in missing.items() if count]:
        raise DamagedCheckpoint(f"it lacks the {kind} of {lacking[0]}")


def _read(store: Store, shard: Shard) -> dict[str, Tensor]:
    content = retry_storage(store.read)(shard.file)
    tick(STORAGE)
    if zlib.crc32(content) != shard.crc32:
        raise DamagedCheckpoint(f"{shard.file} does not match its checksum")
    return load(content)


def _grouped(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    group, size = list[Slice](), 0
    for piece in (it for it in slices if len(it.values)):
        if group and size + piece.values.nbytes > SHARD_BYTES:
            yield group
            group, size = [], 0
        group.append(piece)
        size += piece.values.nbytes
    if group:
        yield group

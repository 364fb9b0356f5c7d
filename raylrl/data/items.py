"""Valid rows: kept in a memory-mapped file, split into trained and held-out ones, and shuffled."""

import heapq
import itertools
import mmap
import pickle
import random
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

import cloudpickle
import numpy as np

from raylrl.data.record import Record
from raylrl.errors import UsageError
from raylrl.records import Row, derive_seed

T = TypeVar("T")
SEEDS = 2**31  # As many as derive_seed gives.
CHUNK_BYTES = 2**20
StoredRow = tuple[str, str, int, Row, str | None]
"""The source, unit, number and value of its `Record`, and its id if the task gives it one."""


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row
    source: str = ""
    """Its source's key, such as `data.train.math`, if there are named ones."""


def mapped(chunks: Iterable[bytes]) -> mmap.mmap | bytes:
    """The chunks one after the other, in a temporary file that the kernel pages in as it is read."""
    try:
        with tempfile.TemporaryFile(buffering=CHUNK_BYTES) as file:
            file.writelines(chunks)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
    except OSError as error:
        raise UsageError(f"Cannot keep the rows in a temporary file: {error}. Check that TMPDIR has room.") from None


def pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):  # cloudpickle takes more, and is slower.
        return bytes(cloudpickle.dumps(value))


class MappedList(Sequence[T], Generic[T]):
    """A list in a memory-mapped temporary file, so that the driver holds a few bytes for each value. Reads copy."""

    def __init__(self, values: Iterable[T], to_pickle: Callable[[T], bytes] = pickled) -> None:
        self._bounds = array("Q", [0])
        self._content = mapped(map(self._counted, map(to_pickle, values)))

    def _counted(self, content: bytes) -> bytes:
        self._bounds.append(self._bounds[-1] + len(content))
        return content

    def __getstate__(self) -> dict[str, Any]:
        """The content can be pickled out of band, and so without a copy in memory."""
        return vars(self) | {"_content": pickle.PickleBuffer(self._content)}

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return Subset(self, place)
        return pickle.loads(self._content[self._bounds[place] : self._bounds[place + 1]])

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(self._content[start:end]) for start, end in itertools.pairwise(self._bounds))


class Subset(Sequence[T], Generic[T]):
    """The values of another sequence at some places."""

    def __init__(self, whole: Sequence[T], places: Iterable[int]) -> None:
        self._whole, self.places = whole, array("Q", places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return Subset(self._whole, self.places[index]) if isinstance(index, slice) else self._whole[self.places[index]]

    def __iter__(self) -> Iterator[T]:
        return map(self._whole.__getitem__, self.places)


class Items(Sequence[Item]):
    """One source's valid rows. They are stored as plain tuples, which pickle several times faster than objects."""

    def __init__(self, rows: Sequence[StoredRow], source: str) -> None:
        self._rows, self._source = rows, source

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return Subset(self, range(len(self))[index]) if isinstance(index, slice) else self._item(self._rows[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, self._rows)

    def _item(self, stored: StoredRow) -> Item:
        file, unit, number, row, row_id = stored
        return Item(row_id or Record(file, unit, number).short_place, row, self._source)


class Mixture(Sequence[T], Generic[T]):
    """Several sources' items, one source after the other. Training takes them in proportion to `weights`."""

    def __init__(self, parts: Mapping[str, Sequence[T]], weights: Mapping[str, float]) -> None:
        self.parts, self._weights, self._each = parts, weights, list(parts.values())
        self._starts = [0, *itertools.accumulate(map(len, self._each))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return Subset(self, place)
        part = bisect_right(self._starts, place) - 1
        return self._each[part][place - self._starts[part]]

    def order(self, seed: int) -> Iterator[int]:
        """Each source's rows are evenly spaced in it, so any batch holds that source's share, to about a row."""

        def timed(name: str, start: int) -> Iterator[tuple[float, int]]:
            places = _epochs(len(self.parts[name]), derive_seed(seed, name))
            return (((count + 0.5) / self._weights[name], start + it) for count, it in enumerate(places))

        return (place for _, place in heapq.merge(*map(timed, self.parts, self._starts)))


class Split(TypedDict):
    """The rule by which rows are held out. Checkpoints and exports store it."""

    fraction: float
    seed: int | None
    """Only runs of 0.1.0 have one. They held out an exact count of keys, in a seeded order."""


def rank_of(key: str, seed: int | None) -> int:
    """The keys with the lowest ranks are held out."""
    return derive_seed(seed, "hold out", key) * 2**32 + derive_seed(key)


def hold_out(items: Sequence[T], ranks: Iterable[int], split: Split) -> tuple[Subset[T], Subset[T]]:
    """Splits into (kept, held out) by each item's `rank_of` alone, unless that would leave a side empty."""
    fraction, each = split["fraction"], np.fromiter(ranks, np.int64)
    ordered = np.sort(each)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    below = bisect_left(distinct, fraction * SEEDS * 2**32, key=int)  # NumPy would round the ranks to floats.
    count = below if split["seed"] is None else round(fraction * len(distinct))
    is_kept = each >= distinct[min(max(count, 1), len(distinct) - 1) if fraction else 0]
    kept, held = (array("Q", np.flatnonzero(it).tobytes()) for it in (is_kept, ~is_kept))
    return Subset(items, kept), Subset(items, held)


def shuffled_batches(items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    places = itertools.islice(
        items.order(seed) if isinstance(items, Mixture) else _epochs(len(items), seed), skip, total
    )
    while batch := [items[it] for it in itertools.islice(places, size)]:
        yield batch


def _epochs(count: int, seed: int) -> Iterator[int]:
    generators = (random.Random(derive_seed(seed, "epoch", n)) for n in itertools.count())
    return itertools.chain.from_iterable(array("Q", it.sample(range(count), count)) for it in generators)

"""Valid rows: kept in a memory-mapped file, split into trained and held-out ones, and shuffled."""

import itertools
import mmap
import pickle
import random
import tempfile
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

import cloudpickle

from raylrl.errors import UsageError
from raylrl.records import Row, derive_seed

T = TypeVar("T")
SEEDS = 2**31  # As many as derive_seed gives.


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row


class MappedList(Sequence[T], Generic[T]):
    """A list in a memory-mapped temporary file, so that the driver holds a few bytes for each value. Reads copy."""

    def __init__(self, values: Iterable[T]) -> None:
        self._bounds = array("Q", [0])
        try:
            with tempfile.TemporaryFile() as file:
                for value in values:
                    self._bounds.append(self._bounds[-1] + file.write(cloudpickle.dumps(value)))
                file.flush()
                self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self else b""
        except OSError as error:
            raise UsageError(
                f"Cannot keep the rows in a temporary file: {error}. Check that TMPDIR has room."
            ) from None

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return Subset(self, place)
        return pickle.loads(self._content[self._bounds[place] : self._bounds[place + 1]])


class Subset(Sequence[T], Generic[T]):
    """The values of another sequence at some places."""

    def __init__(self, whole: Sequence[T], places: Iterable[int]) -> None:
        self._whole, self.places = whole, array("Q", places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return Subset(self._whole, self.places[index]) if isinstance(index, slice) else self._whole[self.places[index]]


class Split(TypedDict):
    """The rule by which rows are held out. Checkpoints and exports store it."""

    fraction: float
    seed: int | None
    """Only runs of 0.1.0 have one. They held out an exact count of keys, in a seeded order."""


def hold_out(items: Sequence[T], key: Callable[[T], str], split: Split) -> tuple[Subset[T], Subset[T]]:
    """Splits into (kept, held out) by each item's key alone, unless that would leave a side empty."""
    fraction, seed = split["fraction"], split["seed"]
    ranks = array("Q", (derive_seed(seed, "hold out", it) * 2**32 + derive_seed(it) for it in map(key, items)))
    distinct = sorted(set(ranks))
    count = bisect_left(distinct, fraction * SEEDS * 2**32) if seed is None else round(fraction * len(distinct))
    first_kept = distinct[min(max(count, 1), len(distinct) - 1) if fraction else 0]
    kept = (place for place, rank in enumerate(ranks) if rank >= first_kept)
    held = (place for place, rank in enumerate(ranks) if rank < first_kept)
    return Subset(items, kept), Subset(items, held)


def shuffled_batches(items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    generators = (random.Random(derive_seed(seed, "epoch", n)) for n in itertools.count())
    epochs = (array("Q", it.sample(range(len(items)), len(items))) for it in generators)
    places = itertools.islice(itertools.chain.from_iterable(epochs), skip, total)
    while batch := [items[it] for it in itertools.islice(places, size)]:
        yield batch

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

from raylrl.errors import UsageError
from raylrl.records import Row, derive_seed

T = TypeVar("T")
SEEDS = 2**31  # As many as derive_seed gives.


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row
    source: str = ""
    """Its source's key, such as `data.train.math`, if there are named ones."""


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
    places = itertools.islice(
        items.order(seed) if isinstance(items, Mixture) else _epochs(len(items), seed), skip, total
    )
    while batch := [items[it] for it in itertools.islice(places, size)]:
        yield batch


def _epochs(count: int, seed: int) -> Iterator[int]:
    generators = (random.Random(derive_seed(seed, "epoch", n)) for n in itertools.count())
    return itertools.chain.from_iterable(array("Q", it.sample(range(count), count)) for it in generators)

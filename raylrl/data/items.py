"""Valid rows: kept in a memory-mapped file, split into trained and held-out ones, and shuffled."""

import heapq
import itertools
import math
import mmap
import pickle
import random
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeVar

import cloudpickle
import numpy as np

from raylrl.data.identity import as_text
from raylrl.data.record import Record
from raylrl.errors import UsageError
from raylrl.records import Row, derive_seed

T = TypeVar("T")
SEEDS = 2**31  # As many as derive_seed gives.
CHUNK_BYTES = 2**20
StoredRow = tuple[str, str, int, Row, str | None]
"""The source, unit, number and value of its `Record`, and its id if the task gives it one."""
EarlierSeeds = Sequence[tuple[int, int]]
"""Of a fork: each seed that the order had before, and how many rows had been taken when the next one replaced it."""


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row
    source: str = ""
    """Its source's key, such as `data.train.math`, if there are named ones."""
    identity: str = ""
    """A digest of what it asks, whatever its spelling or place."""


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
        self._whole = whole
        self.places = array("Q", places.astype(np.uint64).tobytes() if isinstance(places, np.ndarray) else places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return Subset(self._whole, self.places[index]) if isinstance(index, slice) else self._whole[self.places[index]]

    def __iter__(self) -> Iterator[T]:
        return map(self._whole.__getitem__, self.places)


class Items(Sequence[Item]):
    """One source's valid rows. They are stored as plain tuples, which pickle several times faster than objects."""

    def __init__(self, rows: Sequence[StoredRow], source: str, identities: Sequence[int]) -> None:
        self._rows, self._source, self.identities = rows, source, identities

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index])
        return self._item(self._rows[index], self.identities[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, self._rows, self.identities)

    def with_places(self) -> Iterator[tuple[tuple[str, str, int], Row]]:
        """Each row, after the source, unit and number of its `Record`."""
        return ((stored[:3], stored[3]) for stored in self._rows)

    def _item(self, stored: StoredRow, identity: int) -> Item:
        file, unit, number, row, row_id = stored
        return Item(row_id or Record(file, unit, number).short_place, row, self._source, as_text(identity))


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

    def order(self, seed: int, earlier_seeds: EarlierSeeds = ()) -> Iterator[int]:
        """Each source's rows are evenly spaced in it, so any batch holds that source's share, to about a row."""
        taken = [(earlier, Counter(itertools.islice(self._turns(), rows))) for earlier, rows in earlier_seeds]
        orders = []
        for part, (name, items) in enumerate(self.parts.items()):
            own_earlier = [(derive_seed(earlier, name), counts[part]) for earlier, counts in taken]
            orders.append(_epochs(len(items), derive_seed(seed, name), own_earlier))
        return (self._starts[part] + next(orders[part]) for part in self._turns())

    def _turns(self) -> Iterator[int]:
        """For each row of the order, the number of its source. No seed has a part in it."""

        def timed(part: int, name: str) -> Iterator[tuple[float, int]]:
            return (((count + 0.5) / self._weights[name], part) for count in itertools.count())

        return (part for _, part in heapq.merge(*itertools.starmap(timed, enumerate(self.parts))))


class Split(TypedDict):
    """The rule by which rows are held out, and what came of it. Checkpoints and exports store it."""

    fraction: float
    """0 for a run that held out no part of its rows."""
    seed: int | None
    """Only runs of 0.1.0 have one. They held out an exact count of keys, in a seeded order."""
    by: NotRequired[Literal["identity", "spelling"]]
    """A run that began before rows had an identity goes by their spelling, and at first recorded only the above."""
    sample_seed: NotRequired[int | None]
    """The seed by which such a run drew its `eval.max_rows`."""
    trained: NotRequired[str]
    """An encoded `IdentitySet` of the rows that the run trains on, and that its starting weights were trained on."""
    carried_over: NotRequired[dict[str, str]]
    """`Division.recorded`, if no rule gives the run's rows, as an earlier release took other rows to be valid."""


def rank_of(key: str, seed: int | None) -> int:
    """The keys with the lowest ranks are held out."""
    return derive_seed(seed, "hold out", key) * 2**32 + derive_seed(key)


def hold_out(items: Sequence[T], ranks: Iterable[int], split: Split) -> tuple[Subset[T], Subset[T]]:
    """Splits into (kept, held out) by each item's `rank_of` alone, unless that would leave a side empty."""
    fraction, each = split["fraction"], np.fromiter(ranks, np.int64)
    distinct = np.unique(each)
    below = bisect_left(distinct, fraction * SEEDS * 2**32, key=int)  # NumPy would round the ranks to floats.
    count = below if split["seed"] is None else round(fraction * len(distinct))
    first_kept = min(max(count, 1), len(distinct) - 1) if fraction else 0
    is_kept = each >= distinct[first_kept]
    return Subset(items, np.flatnonzero(is_kept)), Subset(items, np.flatnonzero(~is_kept))


def shuffled_batches(
    items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0, earlier_seeds: EarlierSeeds = ()
) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    order = items.order(seed, earlier_seeds) if isinstance(items, Mixture) else _epochs(len(items), seed, earlier_seeds)
    places = itertools.islice(order, skip, total)
    while batch := [items[place] for place in itertools.islice(places, size)]:
        yield batch


def _epochs(count: int, seed: int, earlier_seeds: EarlierSeeds) -> Iterator[int]:
    """A seed that takes over within an epoch shuffles only the rows that the epoch has yet to give."""
    for epoch in itertools.count():
        first = epoch * count
        order, taken = array("Q", range(count)), 0
        for own_seed, until in [*earlier_seeds, (seed, math.inf)]:
            if taken < count and until - first > taken:
                generator = random.Random(derive_seed(own_seed, "epoch", epoch))
                order[taken:] = array("Q", generator.sample(order[taken:], count - taken))
                taken = int(min(until - first, count))
        yield from order

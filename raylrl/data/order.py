"""The order in which training takes rows: a fresh shuffle in each epoch, with several sources mixed by weight.

The order follows from the seed alone, so a run that resumes finds its place by skipping the rows that it has taken.
A source is the rows of one file, folder or data set. `derive_seed` hashes its arguments into a new seed.
"""

import heapq
import itertools
import math
import random
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from raylrl.data.sequences import UINT64, Subset
from raylrl.records import derive_seed

T = TypeVar("T")
EarlierSeeds = Sequence[tuple[int, int]]
"""Each seed that the order had before its present one, with how many rows had been taken when that seed was replaced.

Only a fork has any. A fork is a run that starts from another run's checkpoint, and it may be given another seed.
"""


class Mixture(Sequence[T], Generic[T]):
    """The rows (items) of several sources as one sequence, one source after the other. `order` mixes them by weight."""

    def __init__(self, items_by_source: Mapping[str, Sequence[T]], weights: Mapping[str, float]) -> None:
        """`weights` has each source's share of every batch. A source's key is a setting such as `data.train.math`."""
        self.items_by_source = items_by_source
        self._weights = weights
        self._items_of_sources = list(items_by_source.values())
        sizes = [len(items) for items in self._items_of_sources]
        self._starts = [0, *itertools.accumulate(sizes)]
        """The index of each source's first item, and then the total number of items."""

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        selected = range(len(self))[index]  # Indexing a range checks the bounds, and resolves a negative index.
        if isinstance(selected, range):
            return Subset(self, selected)
        source_number = bisect_right(self._starts, selected) - 1
        return self._items_of_sources[source_number][selected - self._starts[source_number]]

    def order(self, seed: int, earlier_seeds: EarlierSeeds = ()) -> Iterator[int]:
        """Yields, without end, the index of each item that training takes.

        Each source goes through epochs of its own. Its rows are evenly spaced in the order, so any batch holds that
        source's share, to within about a row.
        """
        # `earlier_seeds` counts the rows of all sources together. Each source needs its own share of those counts.
        taken_under_earlier_seeds = []
        for earlier_seed, rows_taken in earlier_seeds:
            rows_by_source = Counter(itertools.islice(self._source_numbers(), rows_taken))
            taken_under_earlier_seeds.append((earlier_seed, rows_by_source))

        source_orders = []
        for source_number, (name, items) in enumerate(self.items_by_source.items()):
            earlier_seeds_of_source = []
            for earlier_seed, rows_by_source in taken_under_earlier_seeds:
                earlier_seeds_of_source.append((derive_seed(earlier_seed, name), rows_by_source[source_number]))
            source_orders.append(_shuffled_epochs(len(items), derive_seed(seed, name), earlier_seeds_of_source))

        for source_number in self._source_numbers():
            yield self._starts[source_number] + next(source_orders[source_number])

    def _source_numbers(self) -> Iterator[int]:
        """Yields, without end, the number of the source that gives each row of the order. No seed affects this.

        Each source's rows fall due at regular times, more often the higher its weight, and are taken as they fall due.
        """

        def due_times(source_number: int, weight: float) -> Iterator[tuple[float, int]]:
            for rows_taken in itertools.count():
                # A source gives one row in each interval of 1 / weight, and the row is due in the interval's middle.
                due_time = (rows_taken + 0.5) / weight
                yield due_time, source_number

        schedules = [due_times(number, self._weights[name]) for number, name in enumerate(self.items_by_source)]
        for _due_time, source_number in heapq.merge(*schedules):
            yield source_number


def shuffled_batches(
    items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0, earlier_seeds: EarlierSeeds = ()
) -> Iterator[list[T]]:
    """Yields the first `total` items of the seeded order, less the first `skip`, in lists of `size`.

    The last list may be shorter. If `total` exceeds the number of items, each further epoch has a fresh shuffle.
    """
    if isinstance(items, Mixture):
        order = items.order(seed, earlier_seeds)
    else:
        order = _shuffled_epochs(len(items), seed, earlier_seeds)
    indices = itertools.islice(order, skip, total)
    while True:
        batch = [items[index] for index in itertools.islice(indices, size)]
        if not batch:
            return
        yield batch


def _shuffled_epochs(row_count: int, seed: int, earlier_seeds: EarlierSeeds) -> Iterator[int]:
    """Yields the indices of `row_count` rows, epoch after epoch without end, each epoch in a shuffle of its own.

    A seed that takes over within an epoch shuffles only the rows that the epoch has yet to give.
    """
    seeds = [*earlier_seeds, (seed, math.inf)]  # The present seed is never replaced.
    for epoch in itertools.count():
        rows_before_epoch = epoch * row_count
        order = array(UINT64, range(row_count))
        settled = 0  # How many rows at the start of this epoch an earlier seed has already given.
        for shuffle_seed, rows_when_replaced in seeds:
            replaced_at = rows_when_replaced - rows_before_epoch  # This is a position within this epoch.
            if settled < row_count and settled < replaced_at:
                generator = random.Random(derive_seed(shuffle_seed, "epoch", epoch))
                order[settled:] = array(UINT64, generator.sample(order[settled:], row_count - settled))
                settled = int(min(replaced_at, row_count))
        yield from order

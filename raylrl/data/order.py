"""Which rows are held out, and in what order the rest are trained on."""

import itertools
import random
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict, TypeVar

from raylrl.data.items import Part
from raylrl.records import derive_seed

T = TypeVar("T")
SEEDS = 2**31  # As many as derive_seed gives.


class Split(TypedDict):
    """Checkpoints and exports store it."""

    fraction: float
    seed: int | None
    """Only runs of 0.1.0 have one. They held out an exact count of keys, in a seeded order."""


def hold_out(items: Sequence[T], key: Callable[[T], str], split: Split) -> tuple[Part[T], Part[T]]:
    """Splits into (kept, held out) by each item's key alone, unless that would leave a side empty."""
    fraction, seed = split["fraction"], split["seed"]
    ranks = array("Q", (derive_seed(seed, "hold out", it) * 2**32 + derive_seed(it) for it in map(key, items)))
    distinct = sorted(set(ranks))
    count = bisect_left(distinct, fraction * SEEDS * 2**32) if seed is None else round(fraction * len(distinct))
    first_kept = distinct[min(max(count, 1), len(distinct) - 1) if fraction else 0]
    kept = (place for place, rank in enumerate(ranks) if rank >= first_kept)
    held = (place for place, rank in enumerate(ranks) if rank < first_kept)
    return Part(items, kept), Part(items, held)


def shuffled_batches(items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    generators = (random.Random(derive_seed(seed, "epoch", n)) for n in itertools.count())
    epochs = (array("Q", it.sample(range(len(items)), len(items))) for it in generators)
    places = itertools.islice(itertools.chain.from_iterable(epochs), skip, total)
    while batch := [items[it] for it in itertools.islice(places, size)]:
        yield batch

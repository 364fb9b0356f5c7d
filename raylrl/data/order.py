"""Which rows are held out, and in what order the rest are trained on."""

import itertools
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from raylrl.data.items import Part
from raylrl.records import derive_seed

T = TypeVar("T")


def hold_out(items: Sequence[T], key: Callable[[T], str], fraction: float, seed: int) -> tuple[Part[T], Part[T]]:
    """Splits into (kept, held out). Items with one key stay together, and at least one key is kept."""
    ranks = array("Q", (derive_seed(seed, "hold out", it) << 32 | derive_seed(it) for it in map(key, items)))
    distinct = sorted(set(ranks))
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1) if fraction else 0
    kept = (place for place, rank in enumerate(ranks) if rank >= distinct[count])
    held = (place for place, rank in enumerate(ranks) if rank < distinct[count])
    return Part(items, kept), Part(items, held)


def shuffled_batches(items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    generators = (random.Random(derive_seed(seed, "epoch", n)) for n in itertools.count())
    epochs = (array("Q", it.sample(range(len(items)), len(items))) for it in generators)
    places = itertools.islice(itertools.chain.from_iterable(epochs), skip, total)
    while batch := [items[it] for it in itertools.islice(places, size)]:
        yield batch

"""The rule by which a share of the rows is held out for evaluation.

Each row has a key that names its conversation, and each key has a rank, which is a hash of the key. The rows with the
lowest ranks are held out. So the rows of one conversation stay together. Adding rows normally moves no other
row. It can if the rule has a seed, or if one conversation had to be moved so that neither side was empty.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Literal, NotRequired, TypedDict, TypeVar

import numpy as np

from raylrl.data.sequences import Subset
from raylrl.records import derive_seed

T = TypeVar("T")
SEED_COUNT = 2**31
"""How many different values `derive_seed`, which hashes its arguments, gives."""
TIE_BREAK_RANGE = 2**32
"""A rank is one hash times this number, plus a second hash that breaks ties."""


class Split(TypedDict):
    """The rule by which a run holds rows out, and what came of that rule. Checkpoints and saved models store it."""

    fraction: float
    """The share of the conversations that is held out. It is 0 for a run that holds out none of `data.train`."""
    seed: int | None
    """Normally None: every rank below a threshold is then held out.

    With a seed, as in the first build of release 0.1.0, the seed goes into each rank, and an exact count of
    conversations is held out.
    """
    by: NotRequired[Literal["identity", "spelling"]]
    """What a row's key is made from: what the row asks ("identity"), or its exact text in its file ("spelling").

    If this entry is absent, the rule goes by spelling, as release 0.1.0 did.
    A new run goes by identity, unless it inherits the rule of a run that went by spelling.
    """
    sample_seed: NotRequired[int | None]
    """The seed that draws the rows to evaluate, if more than `eval.max_rows` are held out.

    Without a seed, the rows with the lowest identities (digests of what they ask) are evaluated.
    """
    trained: NotRequired[str]
    """The identities of all rows that this run or any earlier run of these weights trains on, packed into a string."""
    carried_over: NotRequired[dict[str, str]]
    """For each source of rows, bit masks of the rows that are trained on and of those that are evaluated.

    It is present only if a run of release 0.1.0 was resumed, and today's validation accepts different rows from that
    release's. The rule would then give another split, so the split is stored row by row.
    """


def rank_of(key: str, seed: int | None) -> int:
    """Returns the rank of a conversation's key, which is spread evenly below `SEED_COUNT * TIE_BREAK_RANGE`."""
    return derive_seed(seed, "hold out", key) * TIE_BREAK_RANGE + derive_seed(key)


def rank_threshold(fraction: float) -> float:
    """Returns the rank below which this share of all possible ranks lies."""
    return fraction * SEED_COUNT * TIE_BREAK_RANGE


def split_by_rank(items: Sequence[T], ranks: Iterable[int], split: Split) -> tuple[Subset[T], Subset[T]]:
    """Returns the items to train on, and the held-out items. `ranks` has the rank of each item (row).

    There must be at least one item. A source without rows is refused when it is read.

    If the rule would leave either side empty, one conversation is moved to that side. A lone conversation is trained
    on, and so is everything if the fraction is 0.
    """
    fraction = split["fraction"]
    item_ranks = np.fromiter(ranks, np.int64)
    distinct_ranks = np.unique(item_ranks)
    if split["seed"] is None:
        # The ranks are compared as Python integers, because NumPy would round them to floats.
        held_out_count = bisect_left(distinct_ranks, rank_threshold(fraction), key=int)
    else:
        held_out_count = round(fraction * len(distinct_ranks))
    fewest_held_out = 1 if fraction else 0
    most_held_out = len(distinct_ranks) - 1
    held_out_count = min(max(held_out_count, fewest_held_out), most_held_out)
    lowest_trained_rank = distinct_ranks[held_out_count]
    is_trained = item_ranks >= lowest_trained_rank
    return Subset(items, np.flatnonzero(is_trained)), Subset(items, np.flatnonzero(~is_trained))

"""What the learner's packing and the transformers engine both need, to compute a shared prefix once."""

from collections.abc import Sequence

import numpy as np


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """The length of their common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length

"""Finds the common prefix of two token sequences, which the learner and the transformers engine compute only once."""

from collections.abc import Sequence

import numpy as np


def shared_prefix_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """Returns the number of tokens with which both sequences begin."""
    shorter_length = min(len(first), len(second))
    differing_positions = np.flatnonzero(np.not_equal(first[:shorter_length], second[:shorter_length]))
    if len(differing_positions):
        return int(differing_positions[0])
    return shorter_length

"""The keys and values of recent sequences, from which a later turn, or a prompt with the same start, goes on."""

from bisect import bisect_left
from typing import Any

from torch import Tensor

from raylrl.models.prefix_sharing import shared_length

Layers = dict[Any, Tensor]
"""For each attention module, [keys and values, 1, key heads, tokens, dim]."""


class PrefixCache:
    """Holds up to `max_tokens`, and forgets its oldest sequences first. None of them is the start of another."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        self._layers: dict[tuple[int, ...], Layers] = {}  # The oldest is first.
        self._sorted: list[tuple[int, ...]] = []  # In this order, a sequence shares the most with a neighbour.
        self._tokens = 0

    def longest_prefix(self, ids: list[int]) -> tuple[int, Layers]:
        """How many of the first tokens of `ids` it has, and their keys and values."""
        length, closest = self._closest(tuple(ids))
        return length, {layer: it[:, :, :, :length] for layer, it in self._layers[closest].items()} if length else {}

    def add(self, ids: list[int], layers: Layers) -> None:
        """The tensors are not copied, so nothing may write to them afterwards."""
        length, closest = self._closest(sequence := tuple(ids))
        if length == len(sequence) or len(sequence) > self.max_tokens:
            return
        if length and length == len(closest):
            self._remove(closest)
        self._sorted.insert(bisect_left(self._sorted, sequence), sequence)
        self._layers[sequence] = dict(layers)
        self._tokens += len(sequence)
        while self._tokens > self.max_tokens:
            self._remove(next(iter(self._layers)))

    def _closest(self, sequence: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """The longest start that `sequence` shares with one that is held, and that one."""
        place = bisect_left(self._sorted, sequence)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max(((shared_length(it, sequence), it) for it in neighbours), default=(0, ()))

    def _remove(self, sequence: tuple[int, ...]) -> None:
        del self._layers[sequence], self._sorted[bisect_left(self._sorted, sequence)]
        self._tokens -= len(sequence)

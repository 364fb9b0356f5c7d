"""Keeps the attention keys and values of recent sequences, so that a prompt with the same prefix can reuse them.

This speeds up a dialogue's later turns, and prompts with a common system message.
"""

from bisect import bisect_left
from typing import Any

from torch import Tensor

from raylrl.models.prefix_sharing import shared_prefix_length

KeysAndValuesByLayer = dict[Any, Tensor]
"""One sequence's keys and values, by attention module: [2 (keys and values), 1, key heads, tokens, dim]."""
TokenIds = tuple[int, ...]


class PrefixCache:
    """Holds up to `max_tokens`, and forgets its oldest sequences first. No cached sequence is a prefix of another."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        self._layers: dict[TokenIds, KeysAndValuesByLayer] = {}  # The oldest sequence comes first.
        self._sorted_sequences: list[TokenIds] = []
        self._token_count = 0

    def longest_prefix(self, ids: list[int]) -> tuple[int, KeysAndValuesByLayer]:
        """Returns how many of the first tokens of `ids` are cached, and their keys and values."""
        length, closest = self._find_closest(tuple(ids))
        if length == 0:
            return 0, {}
        prefix_layers = {layer: tensor[:, :, :, :length] for layer, tensor in self._layers[closest].items()}
        return length, prefix_layers

    def add(self, ids: list[int], layers: KeysAndValuesByLayer) -> None:
        """Keeps the keys and values of `ids`. The tensors are not copied, so nothing may write to them afterwards."""
        sequence = tuple(ids)
        common_length, closest = self._find_closest(sequence)
        is_cached_already = common_length == len(sequence)
        if is_cached_already or len(sequence) > self.max_tokens:
            return
        extends_closest = common_length > 0 and common_length == len(closest)
        if extends_closest:  # The new sequence contains all of the old one.
            self._remove(closest)

        self._sorted_sequences.insert(bisect_left(self._sorted_sequences, sequence), sequence)
        self._layers[sequence] = dict(layers)
        self._token_count += len(sequence)
        while self._token_count > self.max_tokens:
            oldest = next(iter(self._layers))
            self._remove(oldest)

    def _find_closest(self, sequence: TokenIds) -> tuple[int, TokenIds]:
        """Finds the cached sequence that shares the longest prefix with `sequence`.

        Returns the length of the shared prefix, and the cached sequence. An empty cache gives 0 and an empty sequence.
        """
        # In sorted order, the best match is directly before or directly after the place where `sequence` would go.
        place = bisect_left(self._sorted_sequences, sequence)
        neighbours = self._sorted_sequences[max(place - 1, 0) : place + 1]
        candidates = [(shared_prefix_length(neighbour, sequence), neighbour) for neighbour in neighbours]
        return max(candidates, default=(0, ()))

    def _remove(self, sequence: TokenIds) -> None:
        del self._layers[sequence]
        del self._sorted_sequences[bisect_left(self._sorted_sequences, sequence)]
        self._token_count -= len(sequence)

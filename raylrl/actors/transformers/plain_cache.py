"""Decoding for any model that transformers can run: each group is a batch of its own, with the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class _Group:
    """Its rows began together, so they are equally long and need no padding."""

    ids: Tensor  # [rows, tokens]
    cache: Any
    cached_tokens: int = 0  # No prompt goes on from another's cache.


class PlainCache:
    """Without `keeps_state`, it computes each whole sequence again for every token."""

    def __init__(self, model: Any, *, keeps_state: bool = True) -> None:
        self._model, self._keeps_state = model, keeps_state
        self._rows: list[tuple[_Group, int]] = []  # Each row's group, and its place in that.

    def prefill(self, prompt: list[int]) -> tuple[Tensor, _Group]:
        """The next token's logits, [1, vocabulary], and what `add` needs of this prompt."""
        group = _Group(torch.tensor([prompt], device=self._model.device), None)
        return self._run(group), group

    def add(self, groups: Sequence[tuple[_Group, int]]) -> None:
        self._rows += [(group, 0) for group, rows in groups for _ in range(rows)]

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens: [rows, 1]; returns [rows, vocabulary]."""
        logits: dict[int, Tensor] = {}
        for group in dict.fromkeys(group for group, _ in self._rows):
            places = {row: place for row, (own, place) in enumerate(self._rows) if own is group}
            if list(places.values()) != list(range(len(group.ids))):
                kept = tokens.new_tensor(list(places.values()))
                group.ids = group.ids[kept]
                if group.cache is not None:
                    group.cache.reorder_cache(kept)
            group.ids = torch.cat([group.ids, tokens[list(places)]], dim=1)
            for place, (row, of_row) in enumerate(zip(places, self._run(group), strict=True)):
                self._rows[row], logits[row] = (group, place), of_row
        return torch.stack([logits[row] for row in range(len(self._rows))])

    def keep(self, row: int, ids: list[int]) -> None:
        """Nothing is kept for a later turn, as not every model's own cache can be rewound."""

    def drop(self, row: int) -> None:
        """The last row takes the dropped one's place."""
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def _run(self, group: _Group) -> Tensor:
        ids = group.ids if group.cache is None else group.ids[:, -1:]
        output = self._model(input_ids=ids, past_key_values=group.cache, use_cache=self._keeps_state, logits_to_keep=1)
        group.cache = output.get("past_key_values") if self._keeps_state else None
        return output.logits[:, -1]

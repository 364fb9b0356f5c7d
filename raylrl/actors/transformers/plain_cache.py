"""Runs a model for the `Decoder`, with the KV cache that the model has in transformers. This works for any model.

A *group* is the samples of one prompt, and each group runs as a batch of its own. The decoder sees a single list of
*rows*, one for each sample of every group. This class is the slower counterpart of `SharedCache`, which runs all groups
as one batch, and the two have the same methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class _Group:
    """The samples of one prompt. They began together, so they are equally long and need no padding."""

    ids: Tensor
    """[samples, tokens]"""
    cache: Any
    """The model's own cache of `ids`, or None."""
    cached_tokens: int = 0
    """How many prompt tokens came from a prefix cache. The decoder reads this, and here it is always 0."""


class _Row(NamedTuple):
    group: _Group
    index_in_group: int
    """The row's index in the group's `ids` and `cache`."""


class PlainCache:
    def __init__(self, model: Any, *, use_cache: bool = True) -> None:
        """Without `use_cache`, the model's cache is not used, and each sequence is computed again for every token."""
        self._model = model
        self._use_cache = use_cache
        self._rows: list[_Row] = []

    def prefill(self, prompt: list[int]) -> tuple[Tensor, _Group]:
        """Runs the prompt. Returns the next token's logits, [1, vocabulary], and the group to pass to `add_rows`."""
        group = _Group(torch.tensor([prompt], device=self._model.device), cache=None)
        return self._run(group), group

    def add_rows(self, groups: Sequence[tuple[_Group, int]]) -> None:
        """Appends rows to the batch. `groups` has each prefilled group, with the number of rows that it gets.

        The group's tensors still hold only the prompt's single sequence. The next `step` copies it for each row.
        """
        for group, row_count in groups:
            self._rows += [_Row(group, index_in_group=0)] * row_count

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Appends a token to each row, and returns the next logits. tokens: [rows, 1]; returns [rows, vocabulary].

        `positions` is unused, as a group has no padding and the model can count the positions itself.
        """
        row_numbers_by_group: dict[_Group, list[int]] = {}
        for row_number, row in enumerate(self._rows):
            row_numbers_by_group.setdefault(row.group, []).append(row_number)

        logits_by_row: dict[int, Tensor] = {}
        for group, row_numbers in row_numbers_by_group.items():
            indices = [self._rows[row_number].index_in_group for row_number in row_numbers]
            if indices != list(range(len(group.ids))):  # Rows have been added, dropped or moved since the last step.
                selection = tokens.new_tensor(indices)
                group.ids = group.ids[selection]
                if group.cache is not None:
                    group.cache.reorder_cache(selection)
            group.ids = torch.cat([group.ids, tokens[row_numbers]], dim=1)
            group_logits = self._run(group)
            for index, row_number in enumerate(row_numbers):
                self._rows[row_number] = _Row(group, index)
                logits_by_row[row_number] = group_logits[index]
        return torch.stack([logits_by_row[row_number] for row_number in range(len(self._rows))])

    def save_as_prefix(self, row: int, ids: list[int]) -> None:
        """Does nothing. `SharedCache` saves a row for later prompts, but not every model's own cache can be rewound."""

    def drop_row(self, row: int) -> None:
        """Removes a row. The last row takes its place."""
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def _run(self, group: _Group) -> Tensor:
        """Runs the model on the group's tokens that are not in its cache. Returns [samples, vocabulary]."""
        new_ids = group.ids if group.cache is None else group.ids[:, -1:]
        output = self._model(
            input_ids=new_ids, past_key_values=group.cache, use_cache=self._use_cache, logits_to_keep=1
        )
        group.cache = output.get("past_key_values") if self._use_cache else None
        return output.logits[:, -1]

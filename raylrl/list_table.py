"""Stores lists that begin alike in only as much room as their differences take.

Each prompt of a dialogue repeats the prompt before it. `raylrl.records.reply` keeps them in a `ListTable`.
"""

from typing import Any, NamedTuple


class _Entry(NamedTuple):
    """One stored list: the first `shared_length` items of the list numbered `base`, and then `own_items`."""

    base: int | None
    shared_length: int
    own_items: list[Any]


class ListTable:
    """A table of numbered lists, each of which may share its beginning with an earlier list.

    Entries refer to each other by number and not directly, so pickle stores a chain of any length without recursion.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, items: list[Any], base: int | None) -> int:
        """Stores `items`, from where they differ from the list numbered `base`. Returns the new list's number."""
        shared_length = 0
        if base is not None:
            shared_length = common_length(items, self.get(base))
        self._entries.append(_Entry(base, shared_length, items[shared_length:]))
        return len(self._entries) - 1

    def get(self, number: int) -> list[Any]:
        """Returns the list with that number. Each call builds a new list."""
        entry = self._entries[number]
        chain = [entry]
        while entry.shared_length and entry.base is not None:
            entry = self._entries[entry.base]
            chain.append(entry)

        items: list[Any] = []
        for entry in reversed(chain):
            del items[entry.shared_length :]
            items += entry.own_items
        return items


def common_length(items: list[Any], others: list[Any]) -> int:
    """Returns how many items at the start of the two lists are equal."""
    if items[: len(others)] == others:  # This is the usual case, and is much quicker than the loop.
        return len(others)
    for index, (item, other) in enumerate(zip(items, others, strict=False)):
        if item != other:
            return index
    return len(items)

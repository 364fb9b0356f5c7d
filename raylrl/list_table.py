"""Lists that begin alike, stored in as much room as their differences take."""

from typing import Any, NamedTuple


class _Entry(NamedTuple):
    base: int | None  # The number of the list that this one begins like.
    shared: int  # How many of that list's items it begins with.
    rest: list[Any]


class ListTable:
    """Entries name each other by number, so a chain of any length is pickled without recursion."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, items: list[Any], base: int | None) -> int:
        """Stores `items` as far as they differ from the list with the number `base`. Returns their own number."""
        shared = 0 if base is None else common_length(items, self.get(base))
        self._entries.append(_Entry(base, shared, items[shared:]))
        return len(self._entries) - 1

    def get(self, number: int) -> list[Any]:
        """A new list each time."""
        chain = [self._entries[number]]
        while chain[-1].shared and chain[-1].base is not None:
            chain.append(self._entries[chain[-1].base])
        items: list[Any] = []
        for entry in reversed(chain):
            del items[entry.shared :]
            items += entry.rest
        return items


def common_length(items: list[Any], others: list[Any]) -> int:
    """How many items both begin with."""
    if items[: len(others)] == others:  # The usual case, and much quicker than the loop.
        return len(others)
    for place, (item, other) in enumerate(zip(items, others, strict=False)):
        if item != other:
            return place
    return len(items)

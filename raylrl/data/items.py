"""Defines an *item*: a row that its task has accepted, together with its id, its source and its identity.

A source is the file, folder or data set that one setting names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raylrl.data.identity import identity_as_hex
from raylrl.data.record import Record
from raylrl.data.sequences import Subset
from raylrl.records import Row

RowPlace = tuple[str, str, int]
"""Where a row was read: its file, what that file is counted in ("line" or "row"), and its number."""
StoredRow = tuple[str, str, int, Row, str | None]
"""The three fields of a `RowPlace`, then the row, and then the row's id if its task gives it one.

Rows are stored as plain tuples, which pickle several times faster than objects.
"""


@dataclass(frozen=True)
class Item:
    """A valid row, and the names by which it is known."""

    id: str
    """The row's name in logs and errors: the id that its task gives it, or else its place, such as `rows.jsonl:4`."""
    row: Row
    source: str = ""
    """The setting that names the row's source, such as `data.train.math`. It is empty if the sources have no names."""
    identity: str = ""
    """A digest of what the row asks, whatever its spelling or place."""


class Items(Sequence[Item]):
    """One source's valid rows. Each `Item` is made from its `StoredRow` as it is asked for."""

    def __init__(self, rows: Sequence[StoredRow], source: str, identities: Sequence[int]) -> None:
        """`source` becomes each item's `source`, and `identities` has one number for each of the `rows`."""
        self._rows = rows
        self._source = source
        self.identities = identities

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # A slice gives a view, so that no row is loaded yet.
            return Subset(self, range(len(self))[index])
        return self._item(self._rows[index], self.identities[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, self._rows, self.identities)

    def with_places(self) -> Iterator[tuple[RowPlace, Row]]:
        """Yields each row together with the place where it was read."""
        for file, place_kind, number, row, _row_id in self._rows:
            yield (file, place_kind, number), row

    def _item(self, stored_row: StoredRow, identity: int) -> Item:
        file, place_kind, number, row, row_id = stored_row
        if not row_id:
            row_id = Record(file, place_kind, number).short_place
        return Item(row_id, row, self._source, identity_as_hex(identity))

"""The raw rows that a preparation has finished, so that one that is stopped can go on from them."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raylrl.data.cache import FOLDER
from raylrl.models.files import private_folder
from raylrl.records import Row

Prepared = tuple[list[Row], Counter[str]]
"""Training rows, and what the task counted as it made them."""


class Journal:
    """A JSON line for each raw row. Several commands may add to it at once, and any may be killed within a line."""

    def __init__(self, name: str) -> None:
        self.finished: dict[tuple[int, str], Prepared] = {}
        """What earlier commands made, by the raw row's place and id."""
        self._file: Path | None = None
        with suppress(OSError):  # Without a cache, a preparation only cannot go on after it is stopped.
            self._file = private_folder(FOLDER) / f"{name}.jsonl"
            with self._file.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):
                        place, row_id, rows, counts = json.loads(line)
                        self.finished[place, row_id] = rows, Counter(counts)

    def add(self, place: int, row_id: str, result: Prepared) -> None:
        if self._file:
            with suppress(OSError), self._file.open("ab", buffering=0) as file:
                # The line break comes first, to end any line that was cut short.
                file.write(b"\n" + json.dumps([place, row_id, *result], default=str).encode())

    def remove(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.unlink()

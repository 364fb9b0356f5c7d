"""Records each raw row that a preparation has finished, so that a preparation that is stopped can go on from there.

To prepare a raw row, such as a chat log, is to have the task turn it into training rows. That may take costly calls to
a model. The journal lies in this user's cache. If the cache cannot be used, the preparation still works, but
starts from the beginning after a stop.
"""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raylrl.data.cache import ROW_CACHE_FOLDER
from raylrl.models.files import private_cache_folder
from raylrl.records import Row

RowsAndCounts = tuple[list[Row], Counter[str]]
"""The training rows that the task made, and the task's counts of what happened meanwhile, such as "failed"."""


class Journal:
    """A file with a JSON line for each raw row. Several commands may add to it at once, and any may die mid-line."""

    def __init__(self, name: str) -> None:
        """Opens the journal of this name, and reads what it holds."""
        self.finished: dict[tuple[int, str], RowsAndCounts] = {}
        """The results that earlier commands have recorded, by the raw row's index and id."""
        self._file: Path | None = None
        with suppress(OSError):
            self._file = private_cache_folder(ROW_CACHE_FOLDER) / f"{name}.jsonl"
            self._read(self._file)

    def add(self, index: int, row_id: str, result: RowsAndCounts) -> None:
        """Appends the result for one raw row."""
        if self._file is None:
            return
        rows, counts = result
        line = json.dumps([index, row_id, rows, counts], default=str).encode()
        # One unbuffered write keeps the lines of several commands apart. The line break comes first, so that it ends
        # any line that was cut short.
        with suppress(OSError), self._file.open("ab", buffering=0) as stream:
            stream.write(b"\n" + line)

    def remove(self) -> None:
        """Deletes the journal's file."""
        if self._file is not None:
            with suppress(OSError):
                self._file.unlink()

    def _read(self, file: Path) -> None:
        with file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # The line is empty, or was cut short.
                    index, row_id, rows, counts = json.loads(line)
                    self.finished[index, row_id] = (rows, Counter(counts))

"""A value that was read, where it came from, and how large it may be."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 50_000_000  # Over ten million tokens.
MAX_DEPTH = 100
TOO_LARGE = f"the row has over {MAX_ROW_CHARACTERS:,} characters, which is the limit"
TOO_DEEP = f"the row is nested over {MAX_DEPTH} deep, which is the limit"
OTHER_ENCODING = "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252, gbk or utf-16-le"
HELD_OUT = re.compile(r"(?i)(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld.?out)(set)?(?![a-z])")


class Record(NamedTuple):
    """With a `fault`, it could not be read, or is no valid row."""

    source: str
    unit: str
    number: int
    value: Any = None
    fault: str | None = None
    is_skipped: bool = False
    """Its fault is one that is never an error."""

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"

    @property
    def short_place(self) -> str:
        return f"{_file_name(self.source)}:{self.number}"


class TableRow(dict[str, Any]):
    """A table's row in which some cells were parsed. `texts` has those cells as they were typed."""

    def __init__(self, values: dict[str, Any], texts: dict[str, str]) -> None:
        super().__init__(values)
        self.texts = texts


@lru_cache(256)
def _file_name(source: str) -> str:
    return Path(source).name


def numbered(source: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(source, "row", number, row) for number, row in enumerate(rows, 1))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (it for each in level for it in (each.values() if isinstance(each, dict) else each))
        if not (level := [it for it in inner if isinstance(it, (dict, list))]):
            return False
    return True

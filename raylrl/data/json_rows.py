"""Records from JSON text: a row on each line, arrays of rows, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

from raylrl.data.record import HELD_OUT, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, numbered
from raylrl.errors import UsageError, first_line

WRAPPERS = ("data", "rows", "records", "items", "examples", "train")
OPENING = re.compile(r"""[\s\ufeff]*(\{\s*(["'}]|\Z)|\[\s*([\[\]{"]|\Z))""")
WHOLE_LINE = re.compile(r'^\ufeff?\{\s*"[^"\n]+"\s*:.*\},?\s*$', re.MULTILINE)
SPREAD_OUT = re.compile(r"""[\s\ufeff]*(\[|\{[ \t]*\n|\{.*[,\[{][ \t]*\n(?![\s\ufeff]*(\{"|\Z)))""")
ASIDE = re.compile(r"[\s\ufeff]*(```|//|#).*\n?")  # A comment, or the fence around a chat's answer.
NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
CONTENT = re.compile(r"[^\s\ufeff]")
CHUNK_CHARACTERS = 2**20
TOO_LONG = f"{TOO_LARGE}. If it is a whole data set, save it with a row on each line"
# pandas writes NaN for an empty cell.
DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def is_json(head: str) -> bool:
    """A broken first line does not hide it."""
    head = _without_asides(head)
    return bool(OPENING.match(head) or WHOLE_LINE.search("\n".join(head.lstrip().split("\n", 3)[:3])))


def read_json(text: TextIO, head: str, source: str) -> Iterator[Record]:
    records = _Documents(text, source).records() if SPREAD_OUT.match(_without_asides(head)) else _lines(text, source)
    first = list(islice(records, 2))
    if len(first) == 1 and isinstance(first[0].value, dict) and (rows := _rows_within(first[0].value, source)):
        return numbered(source, rows)
    return chain(first, records)


def _without_asides(head: str) -> str:
    start = 0
    while aside := ASIDE.match(head, start):
        start = aside.end()
    return head[start:]


def _rows_within(whole: dict[str, Any], source: str) -> list[Any] | None:
    """A file's only object may hold its rows under a name, or by column, as pandas and `datasets` save them."""
    lists = {name: it for name, it in whole.items() if isinstance(it, list) and it}
    if whole.keys() - {"index"} == lists.keys() - {"index"} == {"columns", "data"}:
        return [
            dict(zip(map(str, whole["columns"]), it, strict=False)) if isinstance(it, list) else it
            for it in whole["data"]
        ]
    tables = [name for name, it in lists.items() if isinstance(it[0], dict)]
    if len(named := [it for it in tables if it in WRAPPERS]) == 1 and not whole.keys() & {"prompt", "messages"}:
        if held_out := next(filter(HELD_OUT.search, tables), None):
            raise UsageError(
                f"{source} holds several splits, {named[0]} and {held_out}. Save each in a file of its own."
            )
        return lists[named[0]]
    if whole and len(lists) == len(whole) and not tables and len({len(it) for it in lists.values()}) == 1:
        if NAMED_AS_LINES.search(source):  # One row of lists looks the same, so only the name can tell.
            return None
        return [dict(zip(whole, it, strict=True)) for it in zip(*whole.values(), strict=True)]
    index: Any = next(iter(whole.values()), {})
    if all(isinstance(it, dict) and it.keys() == index.keys() for it in whole.values()) and "".join(index).isdigit():
        return [{name: column[key] for name, column in whole.items()} for key in index]
    return None


def _lines(text: TextIO, source: str) -> Iterator[Record]:
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{source}, line {number}: {TOO_LONG}.")
        if line[0] == "{" or (CONTENT.search(line) and not ASIDE.match(line)):
            try:
                yield Record(source, "line", number, _decoded(line))
            except (RecursionError, ValueError) as error:
                yield Record(source, "line", number, fault=_fault(error))


def _decoded(line: str) -> Any:
    if line[0] == "{":  # The usual line needs no search for white space at either end.
        value, end = DECODER.raw_decode(line)
        if line[end:] == "\n":
            return value
    return DECODER.decode(line.lstrip("\ufeff"))


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
    return f"not readable as JSON ({TOO_DEEP if isinstance(error, RecursionError) else first_line(error)})"


class _Documents:
    """Holds one row's text at a time. A fault leaves no way to find the next row, so it ends the reading."""

    def __init__(self, text: TextIO, source: str) -> None:
        self._text, self._source = text, source
        self._buffer, self._at, self._lines_before = "", 0, 0

    def records(self) -> Iterator[Record]:
        return numbered(self._source, self._rows())

    def _rows(self) -> Iterator[Any]:
        while self._peek():
            if aside := ASIDE.match(self._buffer, self._at):
                self._at = aside.end()
            elif self._take("["):
                yield from self._items()
            else:
                yield self._value()

    def _items(self) -> Iterator[Any]:
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self._refusal('not valid JSON (expected "," or "]" after a row)', self._at)

    def _peek(self) -> str:
        while not (found := CONTENT.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, mark: str) -> bool:
        is_there = self._peek() == mark
        self._at += is_there
        return is_there

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._at = DECODER.raw_decode(self._buffer, self._at)
                return value
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise self._refusal(TOO_LONG, self._at) from None
                if not (may_be_cut and self._read_more()):
                    raise self._refusal(f"not valid JSON ({error.msg.removesuffix(' at')})", error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._refusal(_fault(error), self._at) from None

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if more := self._text.read(max(CHUNK_CHARACTERS, min(held, MAX_ROW_CHARACTERS + 1 - held))):
            self._lines_before += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _refusal(self, fault: str, position: int) -> UsageError:
        line = self._lines_before + self._buffer.count("\n", 0, position) + 1
        return UsageError(f"{self._source}, line {line}: {fault}.")

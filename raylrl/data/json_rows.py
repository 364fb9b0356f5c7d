"""Reads records from JSON text: a row on each line, arrays of rows, or indented objects one after another.

A record is a row together with its place in the file. A file's head is its first million characters or so. An aside is
a line that is not JSON but is harmless: a comment, or the code fence around an answer that was copied from a chat.
A fault is a text that says why a row cannot be read.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from raylrl.data.record import (
    HELD_OUT_NAME,
    MAX_ROW_CHARACTERS,
    TOO_DEEP_FAULT,
    TOO_LARGE_FAULT,
    Record,
    numbered_records,
)
from raylrl.errors import UsageError, first_line

# In these patterns, \ufeff is a byte order mark. Files that were joined may have one at the start of any line.
JSON_OPENING = re.compile(r"""[\s\ufeff]*(\{\s*(["'}]|\Z)|\[\s*([\[\]{"]|\Z))""")
"""A brace or a bracket, followed by what could begin or end its content."""
OBJECT_ON_ONE_LINE = re.compile(r'^\ufeff?\{\s*"[^"\n]+"\s*:.*\},?\s*$', re.MULTILINE)
SPANS_LINES = re.compile(r"""[\s\ufeff]*(\[|\{[ \t]*\n|\{.*[,\[{][ \t]*\n(?![\s\ufeff]*(\{"|\Z)))""")
"""The start of a file that cannot be read line by line: an array, or an object that its first line leaves open.

An open first line does not match if a new object or the end of the file comes next, as it is then just a broken row.
"""
ASIDE = re.compile(r"[\s\ufeff]*(```|//|#).*\n?")
VISIBLE_CHARACTER = re.compile(r"[^\s\ufeff]")
JSONL_FILE_NAME = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.IGNORECASE)

NAMES_OF_ROW_LISTS = ("data", "rows", "records", "items", "examples", "train")
LINES_SEARCHED_FOR_OBJECT = 3
CHUNK_CHARACTERS = 2**20
LONGEST_CUT_TOKEN = 16
"""A parse error this near the end of the text that has been read may only be a value cut short, such as `-Infin`."""
TOO_LARGE_WITH_ADVICE = f"{TOO_LARGE_FAULT}. If it is a whole data set, save it with a row on each line"


def _parse_constant(name: str) -> float | None:
    """Returns the value of NaN, Infinity or -Infinity. NaN is None, because pandas writes it for an empty cell."""
    return None if name == "NaN" else float(name)


DECODER = json.JSONDecoder(parse_constant=_parse_constant)


def is_json(head: str) -> bool:
    """Returns whether a file with this head is JSON. A broken first line is overlooked if a whole object follows."""
    head = _without_leading_asides(head)
    if JSON_OPENING.match(head):
        return True
    first_lines = head.lstrip().split("\n", LINES_SEARCHED_FOR_OBJECT)[:LINES_SEARCHED_FOR_OBJECT]
    return OBJECT_ON_ONE_LINE.search("\n".join(first_lines)) is not None


def read_json(text: TextIO, head: str, source: str) -> Iterator[Record]:
    """Returns the records in `text`, which begins with `head`. `source` is the file's name in records and errors."""
    if SPANS_LINES.match(_without_leading_asides(head)):
        records = _DocumentReader(text, source).records()
    else:
        records = _records_by_line(text, source)
    first_records = list(islice(records, 2))  # Two are enough to tell whether the file has only one.
    is_single_object = len(first_records) == 1 and isinstance(first_records[0].value, dict)
    if is_single_object:
        inner_rows = _rows_within(first_records[0].value, source)
        if inner_rows:
            return numbered_records(source, inner_rows)
    return chain(first_records, records)


def _without_leading_asides(head: str) -> str:
    start = 0
    aside = ASIDE.match(head)
    while aside:
        start = aside.end()
        aside = ASIDE.match(head, start)
    return head[start:]


def _rows_within(document: dict[str, Any], source: str) -> list[Any] | None:
    """Returns the rows that a file's only object holds, or None if that object is itself a row.

    pandas and `datasets` save a table as one object in several ways, and each is shown below.
    """
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    lists_of_objects = [name for name, values in lists.items() if isinstance(values[0], dict)]

    # {"columns": ["a", "b"], "data": [[1, 2], ...]}, perhaps with an "index".
    names = document.keys() - {"index"}
    if names == {"columns", "data"} and names <= lists.keys():
        return _rows_from_cells(document["columns"], document["data"])

    # {"data": [{"a": 1}, ...], "version": 2}
    row_lists = [name for name in lists_of_objects if name in NAMES_OF_ROW_LISTS]
    has_prompt = "prompt" in document or "messages" in document
    if len(row_lists) == 1 and not has_prompt:
        for name in lists_of_objects:
            if HELD_OUT_NAME.search(name):
                raise UsageError(
                    f"{source} holds several splits, {row_lists[0]} and {name}. Save each in a file of its own."
                )
        return lists[row_lists[0]]

    # {"a": [1, ...], "b": [2, ...]}
    has_only_plain_lists = len(lists) == len(document) and not lists_of_objects
    list_lengths = {len(values) for values in lists.values()}
    if has_only_plain_lists and len(list_lengths) == 1:
        if JSONL_FILE_NAME.search(source):  # One row of lists looks the same, so only the file's name can tell.
            return None
        cells_of_rows = zip(*document.values(), strict=True)
        return [dict(zip(document, cells, strict=True)) for cells in cells_of_rows]

    # {"a": {"0": 1, ...}, "b": {"0": 2, ...}}
    return _rows_from_numbered_cells(document)


def _rows_from_cells(columns: list[Any], cells_of_rows: list[Any]) -> list[Any]:
    """Returns a row for each list of cells. An entry that is no list is passed on, to be reported as a bad row."""
    names = [str(column) for column in columns]
    rows = []
    for cells in cells_of_rows:
        rows.append(dict(zip(names, cells, strict=False)) if isinstance(cells, list) else cells)
    return rows


def _rows_from_numbered_cells(document: dict[str, Any]) -> list[Any] | None:
    """Returns the rows of an object in which every column maps the same row numbers to cells. None for any other."""
    columns = list(document.values())
    if not columns or not all(isinstance(column, dict) for column in columns):
        return None
    row_numbers = columns[0].keys()
    if not "".join(row_numbers).isdigit() or any(column.keys() != row_numbers for column in columns):
        return None
    rows = []
    for row_number in row_numbers:
        rows.append({name: column[row_number] for name, column in document.items()})
    return rows


def _records_by_line(text: TextIO, source: str) -> Iterator[Record]:
    """Yields a record for each line but the blank ones and the asides. A line that does not parse gets a fault."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{source}, line {number}: {TOO_LARGE_WITH_ADVICE}.")
        # The first test is only for speed: nearly every line begins with a brace, and then needs neither pattern.
        if line[0] != "{" and (not VISIBLE_CHARACTER.search(line) or ASIDE.match(line)):
            continue
        try:
            record = Record(source, "line", number, _parse_line(line))
        except (RecursionError, ValueError) as error:
            record = Record(source, "line", number, fault=_describe_fault(error))
        yield record


def _parse_line(line: str) -> Any:
    if line[0] == "{":  # This is a fast path. `decode` would search for white space at both ends of the line.
        value, end = DECODER.raw_decode(line)
        if line[end:] == "\n":
            return value
    return DECODER.decode(line.lstrip("\ufeff"))


def _describe_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({_message_without_place(error)}, column {error.colno})"
    cause = TOO_DEEP_FAULT if isinstance(error, RecursionError) else first_line(error)
    return f"not readable as JSON ({cause})"


def _message_without_place(error: json.JSONDecodeError) -> str:
    """Returns the parser's message without a final " at", as in "Unterminated string starting at"."""
    return error.msg.removesuffix(" at")


class _DocumentReader:
    """Reads arrays of rows, and objects that span lines, holding little more than one row's text at a time.

    After a fault there is no way to find the next row, so a fault ends the reading with an error.
    """

    def __init__(self, text: TextIO, source: str) -> None:
        self._text = text
        self._source = source
        self._buffer = ""
        self._position = 0
        """The index of the first character in the buffer that has not been consumed."""
        self._lines_before_buffer = 0

    def records(self) -> Iterator[Record]:
        """Returns a record for each element of each array, and for each value that stands outside an array."""
        return numbered_records(self._source, self._rows())

    def _rows(self) -> Iterator[Any]:
        while self._peek():
            aside = ASIDE.match(self._buffer, self._position)
            if aside:
                self._position = aside.end()
            elif self._take("["):
                yield from self._array_elements()
            else:
                yield self._take_value()

    def _array_elements(self) -> Iterator[Any]:
        """Yields the elements of an array whose opening bracket has been consumed. A trailing comma is allowed."""
        while not self._take("]"):
            yield self._take_value()
            if not self._take(",") and self._peek() != "]":
                raise self._error('not valid JSON (expected "," or "]" after a row)', self._position)

    def _peek(self) -> str:
        """Skips white space, and returns the next character without consuming it. Returns "" at the end of the file."""
        while True:
            visible = VISIBLE_CHARACTER.search(self._buffer, self._position)
            if visible:
                self._position = visible.start()
                return visible.group()
            self._position = len(self._buffer)
            if not self._read_more():
                return ""

    def _take(self, character: str) -> bool:
        """Consumes the next visible character if it is this one, and returns whether it was."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _take_value(self) -> Any:
        """Consumes and returns the next JSON value, reading more of the file until the value is whole."""
        self._peek()
        while True:
            try:
                value, self._position = DECODER.raw_decode(self._buffer, self._position)
                return value
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - LONGEST_CUT_TOKEN
                may_be_cut_short = is_near_end or error.msg.startswith("Unterminated")
                if may_be_cut_short and self._unconsumed_count() > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LARGE_WITH_ADVICE, self._position) from None
                has_more_text = may_be_cut_short and self._read_more()
                if not has_more_text:
                    raise self._error(f"not valid JSON ({_message_without_place(error)})", error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._error(_describe_fault(error), self._position) from None

    def _unconsumed_count(self) -> int:
        return len(self._buffer) - self._position

    def _read_more(self) -> bool:
        """Drops the consumed text from the buffer and adds more of the file. Returns False at the end of the file."""
        # The buffer doubles, so that a long row is parsed only a few times, but it stops just past the limit on a row.
        unconsumed_count = self._unconsumed_count()
        growth = min(unconsumed_count, MAX_ROW_CHARACTERS + 1 - unconsumed_count)
        new_text = self._text.read(max(CHUNK_CHARACTERS, growth))
        if not new_text:
            return False
        self._lines_before_buffer += self._buffer.count("\n", 0, self._position)
        self._buffer = self._buffer[self._position :] + new_text
        self._position = 0
        return True

    def _error(self, fault: str, position: int) -> UsageError:
        """Returns the error for a fault at this position in the buffer."""
        line_number = self._lines_before_buffer + self._buffer.count("\n", 0, position) + 1
        return UsageError(f"{self._source}, line {line_number}: {fault}.")

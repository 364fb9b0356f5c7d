"""Reads records from delimited text, such as CSV and TSV, and works out which delimiter the file has.

A record is a row together with its place in its file. A file's head is its first million characters or so, and its
dialect is the keyword arguments with which `csv.reader` splits it. A `Line` is one row of the table. Its `cells` leave
out any empty ones at its end, and its `width` counts those too.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, NamedTuple, TextIO

from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.record import MAX_ROW_CHARACTERS, TOO_LARGE_FAULT, Record
from raylrl.data.tables import Line, find_header, line_of, sample_first_lines, table_records
from raylrl.errors import UsageError

NO_DELIMITER = "\x1f"
"""A control character that text does not contain, so that splitting by it gives a single column."""
DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")
"""Of two delimiters that fit a file equally well, the earlier one wins."""
DECLARED_DELIMITER = re.compile(r'"?sep=(?P<delimiter>.)"?\n', re.IGNORECASE)
"""A first line like `sep=;`, with which a file tells Excel its delimiter."""
CODE_FENCE = re.compile(r"```\w*")
BAD_QUOTING = 'a quoted cell does not end where it should. A quote within a cell is written twice: ""'


class Fit(NamedTuple):
    """How well a delimiter explains the head of a file. The greater of two fits is the better one."""

    known_columns: int
    """How many of the task's columns the header then has."""
    regular_width: int
    """How many cells the header then has, if it has several and most lines agree with it. Otherwise 0."""


def read_delimited(
    open_text: Callable[[], AbstractContextManager[TextIO]], head: str, source: str, options: ReadOptions
) -> Iterator[Record]:
    """Returns the file's records. `open_text` opens the file at its start, and `source` is its name in messages."""
    # The csv module's limit on a cell holds for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    declaration = DECLARED_DELIMITER.match(head)
    if declaration:
        delimiter = declaration["delimiter"]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _fit(head, candidate, options.columns))
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "skipinitialspace": _has_space_after_delimiters(head, delimiter, options.columns),
    }

    def read_lines() -> Iterator[Line]:
        with open_text() as text:
            for line in _split_into_lines(text, dialect, source):
                is_declaration = declaration is not None and line.number == 1
                if not is_declaration:
                    yield line

    # Scripts often join cells with tabs and quote none of them, so a quote in such a file may be plain text. If it
    # does not parse with quoting, it is read without, provided that all of its lines then have the same width.
    if delimiter == "\t":
        try:
            for _line in read_lines():  # This pass only finds out whether the file parses.
                pass
        except UsageError:
            dialect["quoting"] = csv.QUOTE_NONE
            widths = {line.width for line in read_lines()}
            if len(widths) > 1:
                raise
    return table_records(read_lines, source, options, in_workbook=False)


def _has_space_after_delimiters(head: str, delimiter: str, columns: Columns) -> bool:
    """Returns whether the header is typed as "a, b, c". Only then do cells lose their leading spaces."""
    sample = _first_lines_of(head, delimiter=delimiter)
    if not sample:
        return False
    _first_name, *later_names = find_header(sample, columns).cells
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _fit(head: str, delimiter: str, columns: Columns) -> Fit:
    sample = _first_lines_of(head, delimiter=delimiter, skipinitialspace=True)
    if not sample:
        return Fit(known_columns=0, regular_width=0)
    header = find_header(sample, columns)
    body = [line for line in sample if line.number > header.number]
    if not body:
        body = [header]
    # A line agrees with the header if the delimiter splits it, and into no more cells than the header has.
    agreeing_share = fmean(line.width > 1 and len(line.cells) <= header.width for line in body)
    is_regular = header.width > 1 and agreeing_share > 0.5
    return Fit(known_columns=columns.count_known(header.cells), regular_width=header.width if is_regular else 0)


def _first_lines_of(head: str, **dialect: Any) -> list[Line]:
    """Returns the first lines of the head that are not empty. Bad quoting is no error here, as the head may be cut."""
    reader = csv.reader(io.StringIO(head), **dialect)
    lines = (line_of(number, cells) for number, cells in enumerate(reader))
    return sample_first_lines(line for line in lines if line.cells)


def _split_into_lines(text: TextIO, dialect: dict[str, Any], source: str) -> Iterator[Line]:
    """Yields the file's lines, but for empty ones and code fences. A quoted cell may span several lines of the text."""
    # The length of each read is bounded, so that a huge file with no line break is never held in memory.
    text_lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")  # This ends when a read returns "".
    reader = csv.reader(text_lines, strict=True, **dialect)
    number = 1  # The line of the text on which the next row begins.
    try:
        for cells in reader:
            characters_with_delimiters = sum(map(len, cells)) + len(cells)
            if characters_with_delimiters > MAX_ROW_CHARACTERS:
                raise UsageError(f"{source}, line {number}: {TOO_LARGE_FAULT}.")
            line = line_of(number, cells)
            is_fence = line.width == 1 and CODE_FENCE.fullmatch(cells[0])
            if line.cells and not is_fence:
                yield line
            number = reader.line_num + 1
    except csv.Error as error:
        is_over_size_limit = "limit" in str(error)  # The message is "field larger than field limit".
        fault = TOO_LARGE_FAULT if is_over_size_limit else BAD_QUOTING
        raise UsageError(f"{source}, line {number}: {fault}.") from None

"""Turns the lines of a table, from delimited text or a workbook's sheet, into records.

A record is a row together with its place in its file. A table that a person has made may have a title above its
header, a line of totals at its end, and its header again wherever two files were joined. None of those becomes a row.

`normalize_name` drops a column name's separators and letter case, which gives its *plain name*.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from raylrl.console import say
from raylrl.data.cells import ColumnParser
from raylrl.data.columns import ID_COLUMNS, Columns, ReadOptions, normalize_name
from raylrl.data.record import Record, TableRow
from raylrl.errors import UsageError

TOTALS = re.compile(r"\W*((grand|sub)\W?)?(totals?|sum)[\W\d_]*", re.IGNORECASE)
"""A line with a word like "Total" or "Sum", and otherwise nothing but numbers and punctuation."""
LINES_SAMPLED = 50
"""How many of a table's first lines are looked at to find its header and its delimiter."""
LINES_SEARCHED_FOR_HEADER = 12
MAX_NAME_CHARACTERS = 200
"""Only this much of a cell is compared with the header, as no column has a longer name."""


class Line(NamedTuple):
    """One line of a table."""

    number: int
    cells: list[str]
    """The line's cells, without the empty ones at its end."""
    width: int
    """How many cells the line has, with the empty ones at its end."""


def line_of(number: int, cells: Iterable[str]) -> Line:
    """Returns the line that has these cells."""
    trimmed_cells = list(cells)
    width = len(trimmed_cells)
    while trimmed_cells and not trimmed_cells[-1].strip():
        trimmed_cells.pop()
    return Line(number, trimmed_cells, width)


def sample_first_lines(lines: Iterator[Line]) -> list[Line]:
    """Returns the sample of a table from which its header and its delimiter are found."""
    return list(islice(lines, LINES_SAMPLED))


def find_header(sample: list[Line], columns: Columns) -> Line:
    """Returns the line that names more of the task's `columns` than any other does.

    If no line names enough of them, this returns the first line that has as many cells as most lines have. That passes
    over a title, which has fewer cells.
    """
    candidates = sample[:LINES_SEARCHED_FOR_HEADER]
    best_named = max(candidates, key=lambda line: (columns.count_known(line.cells), len(line.cells)))
    lines_above = candidates[: candidates.index(best_named)]
    cell_count = len(best_named.cells)
    is_below_possible_header = cell_count > 1 and any(len(line.cells) >= cell_count for line in lines_above)
    # If an earlier line could be the header, a single match may be mere data, such as the language code "id".
    names_needed = 2 if is_below_possible_header else 1
    if columns.count_known(best_named.cells) >= names_needed:
        return best_named
    lines_by_cell_count = Counter(len(line.cells) for line in sample)
    # Of two counts that are equally common, the higher one is taken.
    usual_cell_count = max(lines_by_cell_count, key=lambda count: (lines_by_cell_count[count], count))
    for line in candidates:
        if len(line.cells) >= usual_cell_count:
            return line
    return candidates[0]


def table_records(
    read_lines: Callable[[], Iterator[Line]], source: str, options: ReadOptions, *, in_workbook: bool
) -> Iterator[Record]:
    """Yields a record for each row of a table. `source` is the file's name in records and messages.

    `read_lines` returns the table's lines that are not empty, from the first. It is called several times, because a
    column's type depends on all of its cells, and a large table is never held in memory here.
    """
    place_kind = "row" if in_workbook else "line"
    sample = sample_first_lines(read_lines())
    if not sample:
        return
    header = find_header(sample, options.columns)
    names = _column_names(header, place=f"{source}, {place_kind} {header.number}")
    plain_id_names = {normalize_name(name) for name in ID_COLUMNS}
    columns = []
    for name in names:
        # Numbers and booleans are parsed only with the option `typed_cells`, but in a column of ids they always are.
        is_typed = options.typed_cells or normalize_name(name) in plain_id_names
        columns.append(ColumnParser(is_typed, in_workbook=in_workbook))

    last_line = deque(read_lines(), maxlen=1).pop()  # This reads every line, and keeps only the last.
    totals_line = None
    if options.skip_totals and last_line != header and TOTALS.fullmatch(" ".join(last_line.cells)):
        totals_line = last_line
        say(
            f"{source}, {place_kind} {totals_line.number} is left out, as a spreadsheet's totals. "
            "data.skip_totals=false keeps it."
        )

    # The first pass over the body works out each column's type, and the second pass makes the rows.
    for line in _body_lines(read_lines(), header, totals_line):
        if len(line.cells) <= len(names):
            for column, cell in zip(columns, line.cells, strict=False):
                column.observe(cell, line.number)
    for name, column in zip(names, columns, strict=True):
        if name and column.became_text_at:  # The cell on that line could not be parsed, though earlier ones could.
            say(
                f'{source}: all of the column "{name}" is read as text, because its cell in {place_kind} '
                f"{column.became_text_at} is."
            )

    for number, cells, _width in _body_lines(read_lines(), header, totals_line):
        if len(cells) > len(names):
            fault = f"it has {len(cells)} cells, and the header has {len(names)}. Quote a cell that holds a delimiter"
            yield Record(source, place_kind, number, fault=fault)
        else:
            yield Record(source, place_kind, number, _parse_row(names, columns, _padded(cells, len(names))))


def _column_names(header: Line, place: str) -> list[str]:
    """Returns a name for each of the header's cells, which is empty for an empty cell. Raises if two are the same."""
    names = _padded([cell.strip() for cell in header.cells], header.width)
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UsageError(f'{place}: two columns are named "{name}". Rename one.')
    return names


def _padded(cells: list[str], width: int) -> list[str]:
    missing_count = width - len(cells)
    return cells + [""] * missing_count


def _body_lines(lines: Iterator[Line], header: Line, totals_line: Line | None) -> Iterator[Line]:
    """Yields the lines below the header, but for the totals and for any line that repeats the header."""
    plain_header = [normalize_name(cell) for cell in header.cells]
    for line in lines:
        if line.number <= header.number or line == totals_line:
            continue
        if [normalize_name(cell[:MAX_NAME_CHARACTERS]) for cell in line.cells] != plain_header:
            yield line


def _parse_row(names: list[str], columns: list[ColumnParser], cells: list[str]) -> dict[str, Any]:
    """Returns a line's row, without the columns that have no name.

    If any cell was parsed, the row is a `TableRow`: a dictionary that also keeps the text of each parsed cell.
    """
    row = {}
    texts_of_parsed_cells = {}
    for name, column, cell in zip(names, columns, cells, strict=True):
        if not name:
            continue
        value = column.value(cell)
        row[name] = value
        if value is not None and not isinstance(value, str):
            texts_of_parsed_cells[name] = str(cell)
    if texts_of_parsed_cells:
        return TableRow(row, texts_of_parsed_cells)
    return row

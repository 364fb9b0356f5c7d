"""Records from delimited text and from workbooks: finds the delimiter, the sheet and the header."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import count, islice
from statistics import fmean
from typing import IO, Any, NamedTuple, TextIO

from raylrl.console import say
from raylrl.data.columns import IDS, Columns, ReadOptions, plain
from raylrl.data.record import MAX_ROW_CHARACTERS, TOO_LARGE, Record, TableRow
from raylrl.errors import UsageError, first_line
from raylrl.values import embedded_value

# Not "007", "+1" or "1.50", whose spelling a number would lose.
NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.(0|\d{0,17}[1-9]))?(e-\d\d)?", re.ASCII)
TRUTHS = {"true": True, "false": False}
DELIMITERS = "\x1f,;\t|"  # The first wins a tie, and stands for none: a single column.
DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
TOTALS = re.compile(r"\W*((grand|sub)\W?)?(totals?|sum)[\W\d_]*", re.IGNORECASE)
FENCE = re.compile(r"```\w*")
MAX_TITLE_ROWS, ROWS_SAMPLED, MAX_NAME_CHARACTERS = 12, 50, 200


class Typed(str):
    """A workbook's number or boolean, which is its spelling too."""

    value: float


def from_workbook(value: Any) -> str:
    if not isinstance(value, int | float):
        return str(value).replace("\r\n", "\n")
    value = int(value) if isinstance(value, float) and value.is_integer() else value  # It has only floats.
    cell = Typed(value)
    cell.value = value
    return cell


def _number(cell: str) -> float | None:
    if not NUMBER.fullmatch(cell := cell.strip()):
        return None
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)


def _truth(cell: str) -> bool | None:
    return TRUTHS.get(cell.strip().lower())


class Column:
    """Shown every cell first, and then asked for their values."""

    def __init__(self, is_typed: bool, *, in_workbook: bool) -> None:
        self._is_typed = is_typed
        scalars = [_number, _truth] if is_typed and not in_workbook else []
        self._readers: list[Callable[[str], Any]] = [*scalars, embedded_value]
        self._cells_read = 0
        self.spoilt_at: int | None = None
        """The line that made it text, after others that had a type."""

    def see(self, cell: str, line: int) -> None:
        if self._readers and cell.strip():
            self._readers = [read for read in self._readers if read(cell) is not None]
            self.spoilt_at = line if self._cells_read and not self._readers else None
            self._cells_read += 1

    def value(self, cell: str) -> Any:
        if isinstance(cell, Typed):
            return cell.value if self._is_typed else str(cell)
        if not cell.strip():
            return None
        return self._readers[0](cell) if self._readers else cell


class Line(NamedTuple):
    number: int
    cells: list[str]
    """Without the empty ones at its end."""
    width: int
    """With them."""


def read_delimited(
    opened: Callable[[], AbstractContextManager[TextIO]], head: str, source: str, options: ReadOptions
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    declared = DECLARED_DELIMITER.match(head)
    delimiter = declared[1] if declared else max(DELIMITERS, key=lambda it: _fit(head, it, options.columns))
    sample = _sample_of(head, delimiter=delimiter)
    later_names = _header(sample, options.columns).cells[1:] if sample else []
    # Only a file that was typed as "a, b" loses its cells' leading spaces.
    dialect = {"delimiter": delimiter, "skipinitialspace": {it[:1] for it in later_names} == {" "}}

    def lines() -> Iterator[Line]:
        with opened() as text:
            yield from (it for it in _split(text, dialect, source) if not (declared and it.number == 1))

    if delimiter == "\t":  # Scripts join cells with tabs, and quote none.
        try:
            deque(lines(), maxlen=0)
        except UsageError:
            dialect["quoting"] = csv.QUOTE_NONE
            if len({it.width for it in lines()}) > 1:
                raise
    return _records(lines, source, "line", options)


def read_workbook(file: IO[bytes], source: str, options: ReadOptions, sheet: str | None) -> Iterator[Record]:
    from python_calamine import CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(file)
        sheets = {it: book.get_sheet_by_name(it).to_python(skip_empty_area=False) for it in book.sheet_names}
    except BaseException as error:  # A Rust panic is no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise UsageError(f"{source} is no workbook that can be read: {first_line(error)}.") from None

    def lines(name: str) -> Iterator[Line]:
        found = (_line(number, map(from_workbook, row)) for number, row in enumerate(sheets[name], 1))
        return (it for it in found if it.cells)

    headers = {name: _header(sample, options.columns) for name in sheets if (sample := _sample(lines(name)))}
    likely = [name for name, it in headers.items() if options.columns.count_in(it.cells)] or list(headers)
    if sheet not in sheets and (sheet or len(likely) > 1):
        raise UsageError(f"{source} has the sheets {', '.join(headers)}. Name one after a colon: FILE:{likely[0]}.")
    return _records(lambda: lines(sheet or likely[0]), source, "row", options) if likely else iter(())


def _line(number: int, cells: Iterable[str]) -> Line:
    kept = list(cells)
    width = len(kept)
    while kept and not kept[-1].strip():
        kept.pop()
    return Line(number, kept, width)


def _split(text: TextIO, dialect: dict[str, Any], source: str) -> Iterator[Line]:
    bounded = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    reader, number = csv.reader(bounded, strict=True, **dialect), 1
    try:
        for cells in reader:
            if sum(map(len, cells)) + len(cells) > MAX_ROW_CHARACTERS:
                raise csv.Error("limit")
            if (line := _line(number, cells)).cells and not (line.width == 1 and FENCE.fullmatch(cells[0])):
                yield line
            number = reader.line_num + 1
    except csv.Error as error:
        fault = 'a quoted cell does not end where it should. A quote within a cell is written twice: ""'
        raise UsageError(f"{source}, line {number}: {TOO_LARGE if 'limit' in str(error) else fault}.") from None


def _sample(lines: Iterator[Line]) -> list[Line]:
    return list(islice(lines, ROWS_SAMPLED))


def _sample_of(head: str, **dialect: Any) -> list[Line]:
    return _sample(it for it in map(_line, count(), csv.reader(io.StringIO(head), **dialect)) if it.cells)


def _fit(head: str, delimiter: str, columns: Columns) -> tuple[int, int]:
    """How well a delimiter explains the start of a file: the task's columns that it finds, then a regular width."""
    if not (sample := _sample_of(head, delimiter=delimiter, skipinitialspace=True)):
        return 0, 0
    header = _header(sample, columns)
    body = [it for it in sample if it.number > header.number] or [header]
    is_regular = fmean(it.width > 1 and len(it.cells) <= header.width for it in body) > 0.5
    return columns.count_in(header.cells), header.width if is_regular and header.width > 1 else 0


def _header(sample: list[Line], columns: Columns) -> Line:
    """The line with most of the task's columns. Failing that, the first that is as wide as most: a title is not."""
    top = sample[:MAX_TITLE_ROWS]
    named = max(top, key=lambda it: (columns.count_in(it.cells), len(it.cells)))
    # Below a line that could be the header, one such name is as likely a cell, such as the language code "id".
    is_below_one = any(len(it.cells) >= len(named.cells) > 1 for it in top[: top.index(named)])
    if columns.count_in(named.cells) > is_below_one:
        return named
    usual = max(Counter(len(it.cells) for it in sample).items(), key=lambda it: it[::-1])[0]
    return next((it for it in top if len(it.cells) >= usual), top[0])


def _records(lines: Callable[[], Iterator[Line]], source: str, unit: str, options: ReadOptions) -> Iterator[Record]:
    if not (sample := _sample(lines())):
        return
    header = _header(sample, options.columns)
    names = [it.strip() for it in header.cells] + [""] * (header.width - len(header.cells))
    if twice := next((name for name, times in Counter(names).items() if name and times > 1), None):
        raise UsageError(f'{source}, {unit} {header.number}: two columns are named "{twice}". Rename one.')
    spelled, ids = list(map(plain, header.cells)), set(map(plain, IDS))
    table = [Column(options.typed_cells or plain(it) in ids, in_workbook=unit == "row") for it in names]

    (last,) = deque(lines(), maxlen=1)
    if has_totals := options.skip_totals and last != header and TOTALS.fullmatch(" ".join(last.cells)):
        say(f"{source}, {unit} {last.number} is left out, as a spreadsheet's totals. data.skip_totals=false keeps it.")

    def body() -> Iterator[Line]:
        """Files that were joined repeat their header."""
        below = (it for it in lines() if it.number > header.number and not (has_totals and it == last))
        return (it for it in below if [plain(cell[:MAX_NAME_CHARACTERS]) for cell in it.cells] != spelled)

    for line in (it for it in body() if len(it.cells) <= len(names)):
        for column, cell in zip(table, line.cells, strict=False):
            column.see(cell, line.number)
    for name, column in (it for it in zip(names, table, strict=True) if it[0] and it[1].spoilt_at):
        say(f'{source}: all of the column "{name}" is read as text, because its cell in {unit} {column.spoilt_at} is.')
    for number, cells, _ in body():
        if len(cells) > len(names):
            fault = f"it has {len(cells)} cells, and the header has {len(names)}. Quote a cell that holds a delimiter"
            yield Record(source, unit, number, fault=fault)
        else:
            yield Record(source, unit, number, _row(names, table, cells + [""] * (len(names) - len(cells))))


def _row(names: list[str], table: list[Column], cells: list[str]) -> dict[str, Any]:
    row, texts = {}, {}
    for name, column, cell in zip(names, table, cells, strict=True):
        if name:
            row[name] = value = column.value(cell)
            if value is not None and not isinstance(value, str):
                texts[name] = str(cell)
    return TableRow(row, texts) if texts else row

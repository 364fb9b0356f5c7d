"""Reads records from an Excel or OpenDocument workbook, and finds the sheet that has the rows.

A record is a row together with its place in its file.
"""

from collections.abc import Iterator
from typing import IO, Any

from raylrl.data.cells import TypedCell
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.record import Record
from raylrl.data.tables import Line, find_header, line_of, sample_first_lines, table_records
from raylrl.errors import UsageError, first_line

Sheet = list[list[Any]]
"""The values of a sheet's cells, row by row from its top left corner."""


def read_workbook(file: IO[bytes], source: str, options: ReadOptions, sheet: str | None) -> Iterator[Record]:
    """Returns the records of the named `sheet`, or of the only likely sheet if no `sheet` is named.

    A sheet is likely if its header has some of the task's columns. If no header has any, every sheet that is not empty
    is likely. Raises if the named sheet is missing, or if several sheets are likely.

    `source` is the file's name in records and messages.
    """
    sheets = _load_sheets(file, source)
    headers = _headers(sheets, options.columns)
    likely_sheets = [name for name, header in headers.items() if options.columns.count_known(header.cells)]
    if not likely_sheets:
        likely_sheets = list(headers)
    if not likely_sheets:  # Every sheet is empty.
        return iter(())
    is_unknown = bool(sheet) and sheet not in sheets
    is_ambiguous = not sheet and len(likely_sheets) > 1
    if is_unknown or is_ambiguous:
        raise UsageError(
            f"{source} has the sheets {', '.join(headers)}. Name one after a colon: FILE:{likely_sheets[0]}."
        )
    chosen_sheet = sheets[sheet or likely_sheets[0]]
    return table_records(lambda: _lines_of(chosen_sheet), source, options, in_workbook=True)


def _load_sheets(file: IO[bytes], source: str) -> dict[str, Sheet]:
    """Returns every sheet of the workbook, by name."""
    from python_calamine import CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = {}
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            # Empty rows at the top are kept, so that a row's number is the one that the user sees.
            sheets[name] = sheet.to_python(skip_empty_area=False)
        return sheets
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library is written in Rust, and its panics do not derive from Exception.
        raise UsageError(f"{source} is no workbook that can be read: {first_line(error)}.") from None


def _headers(sheets: dict[str, Sheet], columns: Columns) -> dict[str, Line]:
    """Returns the header of each sheet that is not empty, by the sheet's name."""
    headers = {}
    for name, sheet in sheets.items():
        sample = sample_first_lines(_lines_of(sheet))
        if sample:
            headers[name] = find_header(sample, columns)
    return headers


def _lines_of(sheet: Sheet) -> Iterator[Line]:
    """Yields a line for each of the sheet's rows that is not empty."""
    for number, values in enumerate(sheet, start=1):
        line = line_of(number, map(_as_cell, values))
        if line.cells:
            yield line


def _as_cell(value: Any) -> str:
    """Returns a cell's text. A number or a boolean becomes a `TypedCell`, which keeps the value too."""
    if not isinstance(value, int | float):
        return str(value).replace("\r\n", "\n")
    if isinstance(value, float) and value.is_integer():  # A workbook stores every number as a float.
        value = int(value)
    cell = TypedCell(value)
    cell.value = value
    return cell

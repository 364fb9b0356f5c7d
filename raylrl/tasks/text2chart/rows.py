"""Checks rows in the layout of the Text2Chart31 data set, and finds the table that a row's program reads.

A row has a chart's `description`, and perhaps a reference program in `code`. If the chart plots a table, `csv-name` is
the file that the program opens, and `data-table` may hold that file's text.
"""

import codecs
from pathlib import Path, PurePosixPath

from raylrl import Row, SandboxFailure

TEXT_FIELDS = ("description", "code", "csv-name", "data-table", "data-type", "plot-category")
PLACEHOLDERS = ("", "none", "nan", "null", "n/a")  # What data sets write in a cell that has no value.
ENCODING_BY_BYTE_ORDER_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def validate_row(row: Row) -> Row:
    """Returns the row with None in each text field that holds a placeholder. Only `description` is required."""
    fields = {name: _text_or_none(name, row[name]) for name in TEXT_FIELDS if name in row}
    description = fields["description"]  # The user sees a `KeyError` here as a missing column.
    if description is None:
        raise ValueError("description is empty")
    csv_name = fields.get("csv-name")
    if csv_name:
        path = PurePosixPath(csv_name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f'csv-name is "{path}"; expected a name within the folder that the program runs in')
    elif fields.get("data-table") and ".csv" in description:  # The description tells the program to open a file.
        raise ValueError("csv-name is missing, so data-table has no file to go in")
    return row | fields


def table_files(row: Row, folder: str | None, encoding: str = "utf-8") -> dict[str, str]:
    """Returns the files that the row's programs need, by name: either its one table, or nothing.

    A table that the row does not hold is looked for at FOLDER/ID/NAME, and then at FOLDER/NAME. Raises `SandboxFailure`
    if it is at neither. That error leaves the program unscored, as the program is not at fault.
    """
    name = row.get("csv-name")
    if not name:
        return {}
    if row.get("data-table"):
        return {name: row["data-table"]}
    is_used = name in (row.get("description") or "") or name in (row.get("code") or "")
    if not is_used:
        return {}

    if folder:
        subfolder = Path(str(row.get("id"))).name  # Only the last part of the id is used, in case it is a path.
        for path in (Path(folder, subfolder, name), Path(folder, name)):
            try:
                return {name: _read_table(path, encoding)}
            except OSError:
                continue
    raise SandboxFailure(f"the table {name} is neither in data-table nor readable in table_folder")


def _read_table(path: Path, encoding: str) -> str:
    """Returns a table's text. A byte-order mark overrides `encoding`.

    The sandbox gets the text as UTF-8, which programs expect. A program must not fail over how a table was saved.
    """
    content = path.read_bytes()
    actual_encoding = encoding
    for mark, marked_encoding in ENCODING_BY_BYTE_ORDER_MARK.items():
        if content.startswith(mark):
            actual_encoding = marked_encoding
    try:
        return content.decode(actual_encoding)
    except UnicodeDecodeError:
        raise SandboxFailure(f"{path} is not {encoding} text. Save it as UTF-8, or set table_encoding") from None


def _text_or_none(name: str, value: object) -> str | None:
    """Returns the text in the field `name`, or None if it is empty or a placeholder."""
    is_nan = value != value  # pandas saves an empty cell as NaN, the only value that differs from itself.
    if value is None or is_nan:
        return None
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.60}; expected text")
    return None if value.strip().lower() in PLACEHOLDERS else value

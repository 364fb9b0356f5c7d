"""Rows in Text2Chart31's layout, and the table that a row's program reads."""

import codecs
import contextlib
from pathlib import Path, PurePosixPath

from raylrl import Row, SandboxFailure

TEXT_FIELDS = ("description", "code", "csv-name", "data-table", "data-type", "plot-category")
PLACEHOLDERS = ("", "none", "nan", "null", "n/a")


def validated(row: Row) -> Row:
    """Only `description` is required. A field with a placeholder in it becomes None."""
    fields = {name: _text(name, row[name]) for name in TEXT_FIELDS if name in row}
    if fields["description"] is None:
        raise ValueError("description is empty")
    name = PurePosixPath(fields.get("csv-name") or "table.csv")
    if name.is_absolute() or ".." in name.parts or not name.parts:
        raise ValueError(f'csv-name is "{name}"; expected a name within the folder that the program runs in')
    if fields.get("data-table") and not fields.get("csv-name") and ".csv" in fields["description"]:
        raise ValueError("csv-name is missing, so data-table has no file to go in")
    return row | fields


def tables(row: Row, folder: str | None, encoding: str = "utf-8") -> dict[str, str]:
    """The files to stage for the row's programs. Raises `SandboxFailure` if one is nowhere to be had."""
    name = row.get("csv-name")
    if name and row.get("data-table"):
        return {name: row["data-table"]}
    if not name or not any(name in (row.get(field) or "") for field in ("description", "code")):
        return {}
    root = Path(folder) if folder else None
    candidates = [root / Path(str(row.get("id"))).name / name, root / name] if root else []
    for path in candidates:
        with contextlib.suppress(OSError):
            return {name: _decoded(path, encoding)}
    raise SandboxFailure(f"the table {name} is neither in data-table nor readable in table_folder")


def _decoded(table: Path, encoding: str) -> str:
    """Programs expect UTF-8, and are not to blame for how a spreadsheet saved their table."""
    content = table.read_bytes()
    marks = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    try:
        return content.decode(next((name for mark, name in marks.items() if content.startswith(mark)), encoding))
    except UnicodeDecodeError:
        raise SandboxFailure(f"{table} is not {encoding} text. Save it as UTF-8, or set table_encoding") from None


def _text(name: str, value: object) -> str | None:
    if value is None or value != value:  # pandas saves an empty cell as NaN.
        return None
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.60}; expected text")
    return None if value.strip().lower() in PLACEHOLDERS else value

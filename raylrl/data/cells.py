"""The values that a table's cells stand for. A column has a type only if all of its cells do."""

import re
from collections.abc import Callable
from typing import Any

from raylrl.messages import embedded_value

# Not "007", "+1" or "1.50", whose spelling a number would lose.
NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.(0|\d{0,17}[1-9]))?(e-\d\d)?", re.ASCII)
TRUTHS = {"true": True, "false": False}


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

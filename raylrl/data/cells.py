"""Decides what the cells of a table's column are: text, numbers, booleans, or lists and objects written as JSON.

A column is parsed only if every one of its cells parses in the same way, so that all rows have the same type in it.
"""

import re
from collections.abc import Callable
from typing import Any

from raylrl.values import embedded_value

NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.(0|\d{0,17}[1-9]))?(e-\d\d)?", re.ASCII)
"""A number as Python would write it. "007", "+1" and "1.50" do not match, as a number would lose their spelling."""
BOOLEANS = {"true": True, "false": False}

Parser = Callable[[str], Any]
"""Returns the value in a cell, or None if the cell holds no value of the parser's type."""


class TypedCell(str):
    """The text of a workbook's cell that the workbook itself stores as a number or a boolean."""

    value: float


def _parse_number(cell: str) -> float | None:
    text = cell.strip()
    if not NUMBER.fullmatch(text):
        return None
    is_integer = text.lstrip("-").isdigit()
    return int(text) if is_integer else float(text)


def _parse_boolean(cell: str) -> bool | None:
    return BOOLEANS.get(cell.strip().lower())


class ColumnParser:
    """Works out the type of one column of a table, and parses its cells.

    First call `observe` with every cell of the column. After that, `value` parses a cell.
    """

    def __init__(self, is_typed: bool, *, in_workbook: bool) -> None:
        """`is_typed` says that numbers and booleans are wanted as such. Lists and objects are always parsed."""
        self._is_typed = is_typed
        self._parsers: list[Parser] = []
        """The parsers that have accepted every cell so far."""
        if is_typed and not in_workbook:  # A workbook says itself which cells are numbers and booleans.
            self._parsers += [_parse_number, _parse_boolean]
        self._parsers.append(embedded_value)  # This parses a list or an object that is written as text.
        self._has_parsed_a_cell = False
        self.became_text_at: int | None = None
        """The line of the cell that made this a column of text, if the cells before that one could be parsed."""

    def observe(self, cell: str, line: int) -> None:
        """Rules out each parser that does not accept this cell. An empty cell rules out none."""
        if not self._parsers or not cell.strip():
            return
        self._parsers = [parse for parse in self._parsers if parse(cell) is not None]
        if self._parsers:
            self._has_parsed_a_cell = True
        elif self._has_parsed_a_cell:
            self.became_text_at = line

    def value(self, cell: str) -> Any:
        """Returns the cell's value, which is None for an empty cell."""
        if isinstance(cell, TypedCell):
            return cell.value if self._is_typed else str(cell)
        if not cell.strip():
            return None
        if not self._parsers:
            return cell
        parse = self._parsers[0]
        return parse(cell)

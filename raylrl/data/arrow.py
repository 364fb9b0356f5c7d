"""Reads rows from Arrow, the format in which Parquet files and the `datasets` library hold them.

Arrow changes nested values in two ways, and both are undone here. `datasets` stores objects that differ from row to row
as JSON text. And Arrow gives every object in a column the same fields, so each tool call's arguments are padded with
nulls for the arguments of all other calls.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from raylrl.conversation.tools import ARGUMENT_KEYS, parameter_schema_of, read_tool_schemas, unpadded_arguments
from raylrl.conversation.types import Schema
from raylrl.records import Row

ArrowType = Any
"""A `pyarrow.DataType`. pyarrow is slow to import, so this file does not import it."""
COLUMNS_OF_TOOL_SCHEMAS = ("tools", "functions")
"""A tool's schema has a "name" and "parameters", so it looks like a call. These columns are not unpadded."""


class ArrowRow(dict[str, Any]):
    """A row as Arrow gives it, together with what is needed to undo Arrow's changes.

    A run's digest of its rows is computed from this unchanged form, so `restored` is called only after that.
    """

    json_types: dict[str, ArrowType]
    """The type of each column that holds JSON text."""
    columns_of_calls: list[str]
    """The columns that hold tool calls."""

    def restored(self) -> Row:
        """Returns the row as it was before Arrow stored it."""
        decoded_columns = {name: _decoded(self[name], arrow_type) for name, arrow_type in self.json_types.items()}
        return with_unpadded_calls(self | decoded_columns, self.columns_of_calls)


def rows_of_batches(batches: Iterable[Any]) -> Iterator[Row]:
    """Yields the rows of Arrow record batches or tables. A row that must be restored is an `ArrowRow`."""
    for batch in batches:
        json_types = {column.name: column.type for column in batch.schema if _has_json(column.type)}
        columns_of_calls = [column.name for column in batch.schema if _has_calls(column.type)]
        if not json_types and not columns_of_calls:
            yield from batch.to_pylist()
            continue
        for plain_row in batch.to_pylist():
            row = ArrowRow(plain_row)
            row.json_types = json_types
            row.columns_of_calls = columns_of_calls
            yield row


def _inner_fields(arrow_type: ArrowType) -> list[Any]:
    """Returns a struct's fields, or the one field that describes a list's items. Any other type has none."""
    return [arrow_type.field(index) for index in range(arrow_type.num_fields)]


def _is_json(arrow_type: ArrowType) -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _has_json(arrow_type: ArrowType) -> bool:
    """Returns whether the type is JSON text, or has some at any depth."""
    if _is_json(arrow_type):
        return True
    return any(_has_json(field.type) for field in _inner_fields(arrow_type))


def _has_calls(arrow_type: ArrowType) -> bool:
    """Returns whether the type has a tool call at any depth: a struct with a name, and with nested arguments.

    `ARGUMENT_KEYS` are the names that different APIs give to a call's arguments, such as "arguments" and "input".
    """
    field_types = {field.name: field.type for field in _inner_fields(arrow_type)}
    if "name" in field_types:
        for key in ARGUMENT_KEYS:
            if key in field_types and field_types[key].num_fields > 0:
                return True
    return any(_has_calls(field_type) for field_type in field_types.values())


def _decoded(value: Any, arrow_type: ArrowType) -> Any:
    """Returns the value with each JSON text in it parsed, at whatever depth its type has one."""
    if value is None or not _has_json(arrow_type):
        return value
    if _is_json(arrow_type):
        return json.loads(value)
    if isinstance(value, list):
        element_type = arrow_type.field(0).type
        return [_decoded(element, element_type) for element in value]
    return {field.name: _decoded(value[field.name], field.type) for field in _inner_fields(arrow_type)}


def with_unpadded_calls(row: Row, columns: Iterable[str]) -> Row:
    """Returns the row with the tool calls in these columns as they were before Arrow padded their arguments."""
    tools: list[Schema] = []
    with suppress(ValueError):  # A task that reads the tools reports what is wrong with them.
        tools = read_tool_schemas(row.get("tools") or [])
    restored_row = dict(row)
    for name in columns:
        if name not in COLUMNS_OF_TOOL_SCHEMAS:
            restored_row[name] = _unpadded(row[name], tools)
    return restored_row


def _unpadded(value: Any, tools: list[Schema]) -> Any:
    """Returns the value with the padding removed from the arguments of every tool call in it, at any depth."""
    if isinstance(value, list):
        return [_unpadded(element, tools) for element in value]
    if not isinstance(value, dict):
        return value
    restored = {}
    for key, field in value.items():
        is_arguments_of_a_call = key in ARGUMENT_KEYS and isinstance(value.get("name"), str)
        if is_arguments_of_a_call:
            # The tool's schema shows the order of the keys, and which integers Arrow has turned into floats.
            tool_parameters = parameter_schema_of(value["name"], tools)
            restored[key] = unpadded_arguments(field, tool_parameters)
        else:
            restored[key] = _unpadded(field, tools)
    return restored

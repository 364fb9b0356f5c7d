"""Rows from Arrow, which is what Parquet files and `datasets` hold. Arrow changes nested values, and that is undone."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from raylrl.conversation.tools import ARGUMENT_KEYS, parameters_of, read_schemas, unpadded_arguments
from raylrl.conversation.types import Schema
from raylrl.records import Row


class ArrowRow(dict[str, Any]):
    """A row as Arrow gives it. A run's digest of its rows is taken of this form, so it is only restored afterwards."""

    json_types: dict[str, Any]
    """The Arrow type of each column that holds JSON text."""
    columns_of_calls: list[str]

    def restored(self) -> Row:
        decoded = {name: _decoded(self[name], kind) for name, kind in self.json_types.items()}
        return with_unpadded_calls(self | decoded, self.columns_of_calls)


def rows_of(batches: Iterable[Any]) -> Iterator[Row]:
    """From record batches or tables."""
    for batch in batches:
        json_types = {column.name: column.type for column in batch.schema if _has_json(column.type)}
        columns_of_calls = [column.name for column in batch.schema if _has_calls(column.type)]
        if not json_types and not columns_of_calls:
            yield from batch.to_pylist()
            continue
        for plain in batch.to_pylist():
            row = ArrowRow(plain)
            row.json_types, row.columns_of_calls = json_types, columns_of_calls
            yield row


def _fields(kind: Any) -> list[Any]:
    """A struct's fields, or the one field of a list's items."""
    return [kind.field(place) for place in range(kind.num_fields)]


def _is_json(kind: Any) -> bool:
    """`datasets` keeps objects that differ from row to row as JSON text, and marks their type."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _has_json(kind: Any) -> bool:
    return _is_json(kind) or any(_has_json(inner.type) for inner in _fields(kind))


def _has_calls(kind: Any) -> bool:
    fields = {inner.name: inner.type for inner in _fields(kind)}
    if "name" in fields and any(fields[key].num_fields for key in ARGUMENT_KEYS if key in fields):
        return True
    return any(map(_has_calls, fields.values()))


def _decoded(value: Any, kind: Any) -> Any:
    if value is None or not _has_json(kind):
        return value
    if _is_json(kind):
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, kind.field(0).type) for item in value]
    return {inner.name: _decoded(value[inner.name], inner.type) for inner in _fields(kind)}


def with_unpadded_calls(row: Row, columns: Iterable[str]) -> Row:
    """The row with the tool calls in those columns as they were before Arrow stored them."""
    tools: list[Schema] = []
    with suppress(ValueError):  # A task that reads the tools reports what is wrong with them.
        tools = read_schemas(row.get("tools") or [])
    return row | {name: _unpadded(row[name], tools) for name in columns if name not in ("tools", "functions")}


def _unpadded(value: Any, tools: list[Schema]) -> Any:
    if isinstance(value, list):
        return [_unpadded(item, tools) for item in value]
    if not isinstance(value, dict):
        return value
    restored = {}
    for key, inner in value.items():
        if key in ARGUMENT_KEYS and isinstance(value.get("name"), str):
            restored[key] = unpadded_arguments(inner, parameters_of(value["name"], tools))
        else:
            restored[key] = _unpadded(inner, tools)
    return restored

"""Logs as people export them: with speakers of their own, and with one turn in each row."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from raylrl.conversation.turns import CALL_KEYS, REASONING_KEYS, ROLES, WEIGHT_KEYS
from raylrl.data.columns import plain
from raylrl.data.record import Record
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.values import as_label, as_text, unpacked

# What each part of a turn may be called, in the order of preference.
SPELLINGS = {
    "session_id": ("sessionid", "conversationid", "dialogueid", "dialogid", "chatid"),
    "role": ("role", "speaker", "sender"),
    "content": ("content", "text", "message", "utterance"),
    "turn": ("turn", "turnid", "turnindex"),
}
TURN_NUMBER = re.compile(r"\d+(\.\d+)?")  # pandas saves 2 as 2.0 once its column has a gap.
SPEAKER_KEYS = ("role", "from")
OF_A_TURN = (*WEIGHT_KEYS, "masked", *REASONING_KEYS, *CALL_KEYS, "tool_call_id")  # Any other column is the row's.


def with_roles(row: Row, roles: Mapping[str, str]) -> Row:
    """Gives each speaker its role, in any column that holds a conversation."""
    if not roles:
        return row
    known = {as_label(speaker): role for speaker, role in roles.items()}

    def cast(turn: Row) -> Row:
        return {key: known.get(as_label(it), it) if plain(key) in SPEAKER_KEYS else it for key, it in turn.items()}

    recast: Row = {}
    for name, given in row.items():
        value = unpacked(given)
        if _is_conversation(value):
            recast[name] = list(map(cast, value))
        elif _is_conversation([value]) and cast(value) != value:  # One message, such as a chosen answer.
            recast[name] = cast(value)
    return row | recast


def _is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(it, dict) and set(SPEAKER_KEYS) & set(map(plain, it)) for it in turns)


def joined_turns(records: Iterable[Record], turn_rows: bool | None) -> Iterator[Record]:
    """A record for each conversation, if the rows are turns. Without `turn_rows`, the first row decides that."""
    records = iter(records)
    if (first := next(records, None)) is None:
        return records
    found = _columns(first.value) if not first.fault else {}
    if turn_rows is None:
        turn_rows = {"role", "content"} <= found.keys() and not {"messages", "prompt"} & first.value.keys()
    return _joined(chain([first], records)) if turn_rows else chain([first], records)


def _columns(row: Row) -> dict[str, str]:
    names = {plain(it): it for it in row}
    found = {part: next(filter(None, map(names.get, spellings)), "") for part, spellings in SPELLINGS.items()}
    return {part: name for part, name in found.items() if name}


def _joined(records: Iterable[Record]) -> Iterator[Record]:
    """A conversation's rows may lie apart. A bad row is never skipped, as its conversation would have a gap."""
    sessions: dict[str, list[Record]] = {}
    for record in records:
        if record.fault:
            raise UsageError(f"{record.place}: {record.fault.rstrip('.')}. Each row is a turn, so none can be skipped.")
        columns = _columns(record.value)
        row = {name: it for name, it in record.value.items() if name not in columns.values()}
        row |= {part: record.value[name] for part, name in columns.items()}
        for part in (it for it in ("session_id", "role", "content") if it not in row):
            raise UsageError(f"{record.place} is one turn, and has no {part}. Name its column in data.columns.{part}.")
        if row["session_id"] is None:
            raise UsageError(f"{record.place} is one turn, and its {columns['session_id']} is empty.")
        sessions.setdefault(str(row["session_id"]).strip(), []).append(record._replace(value=row))
    for turns in sessions.values():
        yield turns[0]._replace(value=_as_one_row([turn.value for turn in turns]))


def _as_one_row(rows: list[Row]) -> Row:
    """Each column that is not about one turn takes its first value."""
    if all(TURN_NUMBER.fullmatch(str(row.get("turn")).strip()) for row in rows):
        rows = sorted(rows, key=lambda row: float(row["turn"]))
    messages, shared = [], dict[str, Any]()
    for row in reversed(rows):
        shared |= {name: value for name, value in row.items() if value is not None}
    for row in rows:
        fields = {_field_of(name): value for name, value in row.items() if _field_of(name) and value not in (None, "")}
        if row.get("name") and ROLES.get(as_label(row["role"])) == "tool":
            fields["name"] = row["name"]
        if row["content"] not in (None, "") or not fields.keys().isdisjoint(CALL_KEYS):
            messages.append({"role": row["role"], "content": _content_of(row["content"])} | fields)
    of_turns = {"role", "content", "turn", *filter(_field_of, shared)}
    others = {name: value for name, value in shared.items() if name not in of_turns}
    return others | {"messages": messages}


@lru_cache(256)
def _field_of(column: str) -> str:
    """The field of a message that a column holds, or nothing."""
    return next((field for field in OF_A_TURN if plain(field) == plain(column)), "")


def _content_of(cell: Any) -> Any:
    is_parts = isinstance(cell, list) and all(isinstance(part, dict) and "type" in part for part in cell)
    if is_parts:
        return cell
    return "" if cell is None else as_text(cell)

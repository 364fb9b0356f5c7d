"""Logs as people export them: with speakers of their own, and with one turn in each row."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from raylrl.conversation.turns import CALL_KEYS, REASONING_KEYS, WEIGHT_KEYS
from raylrl.data.columns import plain
from raylrl.data.record import Record
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.values import as_label, as_text, embedded_value

# What each part of a turn may be called, in the order of preference.
SPELLINGS = {
    "session_id": ("sessionid", "conversationid", "dialogueid", "dialogid", "chatid"),
    "role": ("role", "speaker", "sender"),
    "content": ("content", "text", "message", "utterance"),
    "turn": ("turn", "turnid", "turnindex"),
}
SPEAKER_KEYS = ("role", "from")
OF_A_TURN = (*WEIGHT_KEYS, "masked", *REASONING_KEYS, *CALL_KEYS, "tool_call_id")  # Any other column is the row's.


def with_roles(row: Row, roles: Mapping[str, str]) -> Row:
    """Gives each speaker its role, in any column that holds a conversation."""
    if not roles:
        return row
    known = {as_label(speaker): role for speaker, role in roles.items()}

    def cast(turn: Row) -> Row:
        return {key: known.get(as_label(it), it) if plain(key) in SPEAKER_KEYS else it for key, it in turn.items()}

    values: Row = {name: embedded_value(it) if isinstance(it, str) else it for name, it in row.items()}
    return row | {name: list(map(cast, it)) for name, it in values.items() if _is_conversation(it)}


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
    if all(str(row.get("turn")).strip().isdecimal() for row in rows):
        rows = sorted(rows, key=lambda row: int(row["turn"]))
    messages, shared = [], dict[str, Any]()
    for row in reversed(rows):
        shared |= {name: value for name, value in row.items() if value is not None}
    for row in rows:
        fields = {name: row[name] for name in OF_A_TURN if row.get(name) not in (None, "")}
        if row["content"] not in (None, "") or not fields.keys().isdisjoint(CALL_KEYS):
            content = "" if row["content"] is None else as_text(row["content"])
            messages.append({"role": row["role"], "content": content} | fields)
    others = {name: value for name, value in shared.items() if name not in ("role", "content", "turn", *OF_A_TURN)}
    return others | {"messages": messages}

"""Reads chat logs as people export them: with their own names for the speakers, and with one turn in each row.

`map_speakers_to_roles` maps names such as "patient" to roles such as "user".
`join_turn_rows` makes one row of each conversation's turns.

A record is a row together with its place in its file, or with its `fault` if it is bad. `normalize_name` drops a column
name's separators and letter case, which gives its *plain name*.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from raylrl.conversation.reading import SPEAKER_KEYS, looks_like_messages
from raylrl.conversation.turns import REASONING_KEYS, ROLE_BY_SPELLING, TOOL_CALL_KEYS, WEIGHT_KEYS
from raylrl.data.columns import normalize_name
from raylrl.data.record import Record
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.values import as_label, as_text, parse_if_serialized

COLUMN_NAMES_BY_PART = {
    "session_id": ("sessionid", "conversationid", "dialogueid", "dialogid", "chatid"),
    "role": ("role", "speaker", "sender"),
    "content": ("content", "text", "message", "utterance"),
    "turn": ("turn", "turnid", "turnindex"),
}
"""For each part of a turn, what its column may be called, without separators and in the order of preference."""
REQUIRED_PARTS = ("session_id", "role", "content")
MESSAGE_FIELDS = (*WEIGHT_KEYS, "masked", *REASONING_KEYS, *TOOL_CALL_KEYS, "tool_call_id")
"""The further columns that describe one turn. Any other column describes the whole conversation.

A weight says how much the turn counts in the loss, and a turn that is "masked" is not trained on.
"""
TURN_NUMBER = re.compile(r"\d+(\.\d+)?")  # pandas saves 2 as 2.0 once its column has a gap.
EMPTY_CELLS = (None, "")


def map_speakers_to_roles(row: Row, roles: Mapping[str, str]) -> Row:
    """Returns the row with each speaker's name replaced by its role, in every column that holds messages.

    `roles` is `data.roles`, which gives the role for each name. A name that it lacks stays as it is.
    """
    if not roles:
        return row
    # `as_label` strips a name and puts it in lower case, so that "Patient " matches "patient".
    role_by_speaker = {as_label(speaker): role for speaker, role in roles.items()}
    changed_columns: Row = {}
    for name, cell in row.items():
        value = parse_if_serialized(cell)  # A table's cell may hold its messages as JSON text.
        if looks_like_messages(value):
            changed_columns[name] = [_with_role(message, role_by_speaker) for message in value]
        elif looks_like_messages([value]):  # The cell is a single message, such as a chosen answer.
            message = _with_role(value, role_by_speaker)
            if message != value:
                changed_columns[name] = message
    return row | changed_columns


def _with_role(message: Row, role_by_speaker: Mapping[str, str]) -> Row:
    changed_message = dict(message)
    for key, value in message.items():
        if as_label(key) in SPEAKER_KEYS:
            changed_message[key] = role_by_speaker.get(as_label(value), value)
    return changed_message


def join_turn_rows(records: Iterable[Record], turn_rows: bool | None) -> Iterator[Record]:
    """Returns a record for each conversation if each row is one turn, and otherwise the records as they are.

    `turn_rows` says whether the rows are turns. If it is None, the columns of the first row decide.
    """
    later_records = iter(records)
    first_record = next(later_records, None)
    if first_record is None:
        return later_records
    if turn_rows is None:
        turn_rows = not first_record.fault and _looks_like_a_turn(first_record.value)
    all_records = chain([first_record], later_records)
    if turn_rows:
        return _conversations(all_records)
    return all_records


def _looks_like_a_turn(row: Row) -> bool:
    if "messages" in row or "prompt" in row:
        return False
    columns = _columns_of_parts(row)
    return "role" in columns and "content" in columns


def _columns_of_parts(row: Row) -> dict[str, str]:
    """Returns, for each part in `COLUMN_NAMES_BY_PART` that the row has, the name of the column that holds it."""
    names_by_plain_name = {normalize_name(name): name for name in row}
    columns = {}
    for part, spellings in COLUMN_NAMES_BY_PART.items():
        for spelling in spellings:
            if spelling in names_by_plain_name:
                columns[part] = names_by_plain_name[spelling]
                break
    return columns


def _conversations(records: Iterable[Record]) -> Iterator[Record]:
    """Yields a record for each conversation, with the place of its first row. A conversation's rows may lie apart."""
    turns_by_session: dict[str, list[Record]] = {}
    for record in records:
        turn = _as_turn(record)
        session = str(turn["session_id"]).strip()
        turns_by_session.setdefault(session, []).append(record._replace(value=turn))
    for turn_records in turns_by_session.values():
        conversation = _as_one_row([record.value for record in turn_records])
        yield turn_records[0]._replace(value=conversation)


def _as_turn(record: Record) -> Row:
    """Returns the record's row, with the parts of its turn under their names in `COLUMN_NAMES_BY_PART`.

    A bad row raises, and is never skipped, as its conversation would then have a gap.
    """
    if record.fault:
        raise UsageError(f"{record.place}: {record.fault.rstrip('.')}. Each row is a turn, so none can be skipped.")
    columns = _columns_of_parts(record.value)
    turn = {name: cell for name, cell in record.value.items() if name not in columns.values()}
    for part, name in columns.items():
        turn[part] = record.value[name]
    for part in REQUIRED_PARTS:
        if part not in turn:
            raise UsageError(f"{record.place} is one turn, and has no {part}. Name its column in data.columns.{part}.")
    if turn["session_id"] is None:
        raise UsageError(f"{record.place} is one turn, and its {columns['session_id']} is empty.")
    return turn


def _as_one_row(turns: list[Row]) -> Row:
    """Returns one conversation's row. A column that describes the whole conversation takes its first value."""
    has_turn_numbers = all(TURN_NUMBER.fullmatch(str(turn.get("turn")).strip()) for turn in turns)
    if has_turn_numbers:
        turns = sorted(turns, key=lambda turn: float(turn["turn"]))
    row = {}
    for turn in reversed(turns):  # The first turn's values are written last, and so win.
        for name, cell in turn.items():
            if cell is not None and not _is_about_one_turn(name):
                row[name] = cell
    messages = []
    for turn in turns:
        fields = _message_fields(turn)
        has_tool_calls = any(key in fields for key in TOOL_CALL_KEYS)
        if turn["content"] not in EMPTY_CELLS or has_tool_calls:
            messages.append({"role": turn["role"], "content": _content_of(turn["content"])} | fields)
    row["messages"] = messages
    return row


def _message_fields(turn: Row) -> Row:
    """Returns the fields, beside its role and content, that a turn's row gives to its message."""
    fields = {}
    for name, cell in turn.items():
        field = _field_in_column(name)
        if field and cell not in EMPTY_CELLS:
            fields[field] = cell
    is_named_tool_result = turn.get("name") and ROLE_BY_SPELLING.get(as_label(turn["role"])) == "tool"
    if is_named_tool_result:
        fields["name"] = turn["name"]
    return fields


def _is_about_one_turn(column: str) -> bool:
    return column in ("role", "content", "turn") or _field_in_column(column) is not None


@lru_cache(maxsize=256)
def _field_in_column(column: str) -> str | None:
    """Returns the one of `MESSAGE_FIELDS` that a column of this name holds, if any."""
    for field in MESSAGE_FIELDS:
        if normalize_name(field) == normalize_name(column):
            return field
    return None


def _content_of(cell: Any) -> Any:
    """Returns a message's content: a list of typed parts as it is, and any other cell as text."""
    if cell is None:
        return ""
    is_list_of_parts = isinstance(cell, list) and all(isinstance(part, dict) and "type" in part for part in cell)
    return cell if is_list_of_parts else as_text(cell)

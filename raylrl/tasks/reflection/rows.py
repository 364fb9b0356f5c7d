"""The three kinds of line: a training row, a logged conversation, and a user's profile."""

import json
from typing import Any, Literal

from raylrl import Row, as_messages
from raylrl.tasks.reflection.notes import as_text, fields_of, is_true

CORRECTIONS = "responses_that_enforce_preferences"
LOG_COLUMNS = ("conversation", "full_conversation_log", "generated_conversations")
COLUMNS = (CORRECTIONS, *LOG_COLUMNS, "i", "persona", "preferences", "problems")


def kind_of(row: Row) -> Literal["training", "log", "logs", "profile"]:
    """Parquet gives every row each column, so a null is taken for an absent field."""
    if row.get("messages") is not None:
        return "training"
    if row.get("conversation") is not None:
        return "log"
    if row.get("generated_conversations") is not None:
        return "logs"
    return "profile" if row.get("preferences") is not None else "training"


def training_row(row: Row) -> Row:
    messages = as_messages(row["messages"])
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError("messages must hold the reflection prompt and then the teacher's reply")
    row = row | {"messages": messages, CORRECTIONS: _texts(row[CORRECTIONS], CORRECTIONS)}
    if not gold_notes(row):
        raise ValueError("the teacher's reply is no JSON object with agent_notes")
    return row


def gold_notes(row: Row) -> str:
    return fields_of(row["messages"][-1]["content"]).get("agent_notes", "")


def log(record: Any) -> Row:
    entries = record.get("full_conversation_log")
    if not isinstance(entries, list):
        raise ValueError("full_conversation_log must list each turn's JSON, as it says which ones are corrections")
    return dict(record) | {"conversation": as_messages(record["conversation"])}


def corrections_in(entries: list[Any]) -> list[str]:
    enforcing = (it for it in entries if isinstance(it, dict) and is_true(it.get("enforce_preferences")))
    return [text for it in enforcing if (text := as_text(it.get("response")))]


def profile(row: Row) -> Row:
    if not (preferences := _texts(row["preferences"], "preferences")):
        raise ValueError("preferences is empty")
    return row | {"persona": as_text(row["persona"]), "preferences": preferences}


def problem(row: Row) -> Row:
    texts = {key: as_text(row[key]) for key in ("problem", "solution")}
    if not all(texts.values()):
        raise ValueError("the problem or its solution is empty")
    return texts


def _texts(value: Any, field: str) -> list[str]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # As a table's cell holds a list.
        value = json.loads(value)
    if not isinstance(value, list) or not all(isinstance(it, str) for it in value):
        raise ValueError(f"{field} is {value!r:.60}; expected a list of texts")
    return value

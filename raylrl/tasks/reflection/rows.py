"""Checks the kinds of row that the task `reflection` (arXiv 2601.02702) reads.

After a conversation, the *reflection prompt* asks a model for notes on how this user wants to be answered.

- "training": `messages` holds the reflection prompt and a teacher's reply, which has the gold notes. Another column
  lists the corrections: the messages in which the user asked the agent to keep to a preference.
- "log": a logged `conversation`. Its `full_conversation_log` has each turn's JSON, which marks the corrections.
- "logs": several logs of one user, in `generated_conversations`.
- "profile": a user's `persona` and `preferences`, from which conversations are simulated.

Each `validate_` function returns its row in a standard form, or raises `ValueError` or `KeyError`. `as_messages`, from
raylrl, parses a conversation in any layout into role-and-content messages.
"""

import json
from typing import Any, Literal

from raylrl import Row, as_messages
from raylrl.tasks.reflection.notes import json_value_as_text, parse_json_fields

CORRECTIONS_COLUMN = "responses_that_enforce_preferences"
LOG_COLUMNS = ("conversation", "full_conversation_log", "generated_conversations")
PROFILE_COLUMNS = ("i", "persona", "preferences", "problems")  # The paper's data numbers each user in `i`.
COLUMNS = (CORRECTIONS_COLUMN, *LOG_COLUMNS, *PROFILE_COLUMNS)


def kind_of(row: Row) -> Literal["training", "log", "logs", "profile"]:
    """Returns the row's kind. Parquet gives every row each column, so a null counts as an absent column."""
    if row.get("messages") is not None:
        return "training"
    if row.get("conversation") is not None:
        return "log"
    if row.get("generated_conversations") is not None:
        return "logs"
    if row.get("preferences") is not None:
        return "profile"
    return "training"  # The row is then refused for lacking `messages`.


def validate_training_row(row: Row) -> Row:
    messages = as_messages(row["messages"])
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError("messages must hold the reflection prompt and then the teacher's reply")
    row = row | {"messages": messages, CORRECTIONS_COLUMN: _list_of_texts(row, CORRECTIONS_COLUMN)}
    if not gold_notes(row):
        raise ValueError("the teacher's reply is no JSON object with agent_notes")
    return row


def validate_log(log: Any) -> Row:
    if not isinstance(log, dict):
        raise ValueError(f"a log is {log!r:.60}; expected an object with conversation and full_conversation_log")
    if not isinstance(log.get("full_conversation_log"), list):
        raise ValueError("full_conversation_log must list each turn's JSON, as it says which ones are corrections")
    return dict(log) | {"conversation": as_messages(log["conversation"])}


def validate_profile(row: Row) -> Row:
    preferences = _list_of_texts(row, "preferences")
    if not preferences:
        raise ValueError("preferences is empty")
    return row | {"persona": json_value_as_text(row["persona"]), "preferences": preferences}


def validate_problem(row: Row) -> Row:
    """Returns just the `problem` and the `solution`, of a problem that a simulated user is to work on."""
    problem = json_value_as_text(row["problem"])
    solution = json_value_as_text(row["solution"])
    if not problem or not solution:
        raise ValueError("the problem or its solution is empty")
    return {"problem": problem, "solution": solution}


def gold_notes(row: Row) -> str:
    """Returns the notes in the teacher's reply of a training row, or "" if it has none."""
    teachers_reply = row["messages"][-1]["content"]
    return parse_json_fields(teachers_reply).get("agent_notes", "")


def corrections_in(log_entries: list[Any]) -> list[str]:
    """Returns what the user said in each turn whose JSON has `enforce_preferences` set to true."""
    corrections = []
    for entry in log_entries:
        if not isinstance(entry, dict):
            continue
        is_correction = str(entry.get("enforce_preferences")).strip().lower() == "true"  # It may be text or a bool.
        response = json_value_as_text(entry.get("response"))
        if is_correction and response:
            corrections.append(response)
    return corrections


def _list_of_texts(row: Row, column: str) -> list[str]:
    value = row[column]
    if isinstance(value, str) and value.lstrip().startswith("["):  # A table's cell holds a list as JSON.
        value = json.loads(value)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{column} is {value!r:.60}; expected a list of texts")
    return value

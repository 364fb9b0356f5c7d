"""Rows in TRL's and verl's layouts."""

import json
from contextlib import suppress
from typing import Any

from raylrl import Message, Row, as_messages

CONVERSATIONS = ("messages", "conversations")
COLUMNS = ("prompt", "completion", "reference", "reward_model", "extra_info", "data_source", "ground_truth")


def normalised(row: Row) -> Row:
    """With a `prompt` that is text or messages. A whole conversation's last answer becomes its `completion`."""
    row = row | {key: _unpacked(row[key]) for key in ("reward_model", "extra_info") if key in row}
    if (prompt := row.get("prompt")) is not None:
        try:
            messages = as_messages(prompt)
        except ValueError as error:
            raise ValueError(str(error).replace("messages is", "prompt is", 1)) from None
        return row | {"prompt": prompt if messages == [{"role": "user", "content": prompt}] else messages}
    key = next((it for it in CONVERSATIONS if row.get(it) is not None), None)
    if key is None:
        raise ValueError(f"it has neither prompt nor messages, only: {', '.join(row)}")
    messages = as_messages(row[key])
    while messages and messages[-1]["role"] == "assistant":  # The policy must not see the answer.
        row = row | {"completion": row.get("completion") or [messages[-1]]}
        messages.pop()
    return row | {"prompt": as_messages(messages)}


def prompt_of(row: Row) -> list[Message]:
    """As in TRL, the reply continues a last message from the assistant."""
    if isinstance(row["prompt"], str):
        return [{"role": "user", "content": row["prompt"]}]
    *turns, last = row["prompt"]
    return [*turns, last | {"role": "prefill"} if turns and last["role"] == "assistant" else last]


def ground_truth(row: Row) -> Any:
    """verl's, or else the column of that name."""
    return (row["reward_model"] if isinstance(row.get("reward_model"), dict) else row).get("ground_truth")


def _unpacked(value: Any) -> Any:
    """A table holds an object as JSON in a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    return value

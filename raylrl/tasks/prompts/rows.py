"""Rows in TRL's and verl's layouts."""

import json
import os
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from raylrl import Message, Row, as_messages, describe, embedded_value, unfolded

CONVERSATIONS = ("messages", "conversations")
COLUMNS = (
    "prompt",
    "completion",
    "reference",
    "reward_model",
    "extra_info",
    "data_source",
    "ground_truth",
    "chosen",
    "rejected",
)
TEMPLATE_MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<(s|bos|start_of_turn)>|\[(INST|gMASK)\]")


def normalised(row: Row) -> Row:
    """With a `prompt` that is text or messages. A whole conversation's last answer becomes its `completion`."""
    row = row | {key: _unpacked(row[key]) for key in ("reward_model", "extra_info") if key in row}
    if row.get("prompt") is None and not any(map(row.get, CONVERSATIONS)) and row.get("chosen") and row.get("rejected"):
        row = row | _with_common_prompt(row["chosen"], row["rejected"])
    if (prompt := row.get("prompt")) is not None:
        try:
            messages = as_messages(prompt)
        except ValueError as error:
            raise ValueError(str(error).replace("messages is", "prompt is", 1)) from None
        return row | {"prompt": prompt if messages == [{"role": "user", "content": prompt}] else messages}
    key = next((it for it in CONVERSATIONS if row.get(it) is not None), None)
    if key is None:
        raise ValueError(f"it has neither prompt nor messages, only: {', '.join(row)}")
    messages = as_messages(row[key], reasoning=True)
    while messages and messages[-1]["role"] == "assistant":  # The policy must not see the answer.
        row = row | {"completion": row.get("completion") or [messages[-1]]}
        messages.pop()
    return row | {"prompt": as_messages(messages)}


def _with_common_prompt(chosen: Any, rejected: Any) -> Row:
    """For a pair of whole conversations, or of hh-rlhf's whole texts."""
    if isinstance(chosen, str) and isinstance(rejected, str) and not embedded_value(chosen):
        prompt, cue, _ = os.path.commonprefix([chosen, rejected]).rpartition("\n\nAssistant:")
        if not cue:
            raise ValueError("chosen and rejected are texts, so the row needs their prompt")
        start = len(prompt + cue)
        return {"prompt": prompt + cue, "chosen": chosen[start:].strip(), "rejected": rejected[start:].strip()}
    first, second = (as_messages(it, reasoning=True) for it in (chosen, rejected))
    shared = len(list(takewhile(lambda it: it[0] == it[1], zip(first[:-1], second[:-1], strict=False))))
    if not shared:
        raise ValueError("chosen and rejected begin differently, so the row needs their prompt")
    return {"prompt": first[:shared], "chosen": first[shared:], "rejected": second[shared:]}


def answer_in(row: Row, column: str) -> list[Message]:
    """The turns in a column that holds an answer, as text or as messages."""
    value = row.get(column)
    turns = embedded_value(value) if isinstance(value, str) else None
    with suppress(ValueError):  # A table holds messages as JSON in a cell. Any other JSON is the answer's text.
        if isinstance(turns, list):
            return as_messages(turns, reasoning=True)
    if isinstance(value, list) and value:
        return as_messages(value, reasoning=True)
    return [] if value in (None, "", []) else [{"role": "assistant", "content": str(value)}]


def prompt_of(row: Row, offer: list[Message]) -> list[Message]:
    """As in TRL, the reply continues a last message from the assistant. `offer` replaces the row's own tools."""
    given = row["prompt"]
    if isinstance(given, str) and TEMPLATE_MARKER.match(given):
        return [*offer, {"role": "user", "content": given, "is_templated": True}]
    *turns, last = unfolded([{"role": "user", "content": given}] if isinstance(given, str) else given)
    turns.append(last | {"role": "prefill"} if turns and last["role"] == "assistant" else last)
    if not offer and (tools := _option(row, "tools", list)):
        offer = [{"role": "tools", "content": "", "tools": tools}]
    first, *rest = [*offer, *turns[bool(offer) and turns[0]["role"] == "tools" :]]
    options = _option(row, "chat_template_kwargs", dict)
    return [first | {"chat_template_kwargs": options} if options else first, *rest]


def _option(row: Row, column: str, kind: type) -> Any:
    if not (given := row.get(column)):
        return None
    value = embedded_value(given) if isinstance(given, str) else given
    if type(value) is not kind or (isinstance(value, list) and not all(isinstance(it, dict) for it in value)):
        raise ValueError(
            f"{column} is {describe(given)}; expected {'a list of schemas' if kind is list else 'an object'}"
        )
    return _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each row's objects the fields of all the others', as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(it) for key, it in value.items() if it is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def ground_truth(row: Row) -> Any:
    """verl's, or else the column of that name."""
    return (row["reward_model"] if isinstance(row.get("reward_model"), dict) else row).get("ground_truth")


def _unpacked(value: Any) -> Any:
    """A table holds an object as JSON in a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    return value

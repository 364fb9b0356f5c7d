"""Brings a row in the layout of TRL, verl, LlamaFactory or ms-swift into one form, which has a `prompt` column.

This file also has the functions that compare two messages or two texts.

`as_messages`, from raylrl, parses a plain text or a conversation in any layout into role-and-content messages. It
raises `ValueError` for a bad conversation.
"""

import json
import os
import re
from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, embedded_value

CONVERSATION_COLUMNS = ("messages", "conversations")
# The columns that the task reads. A file may spell them in any letter case.
COLUMNS = (
    "prompt",
    "completion",
    "system",
    "system_prompt",
    "history",
    "tools",
    "enable_thinking",
    "chat_template_kwargs",
    "reference",
    "reward_model",
    "extra_info",
    "data_source",
    "ground_truth",
    "chosen",
    "rejected",
)
VERL_OBJECT_COLUMNS = ("reward_model", "extra_info")
# Alpaca's and ms-swift's columns. The request's parts are joined in this order. Of the answer columns, the first that
# is filled is taken.
REQUEST_COLUMNS = ("instruction", "query", "input", "context")
ANSWER_COLUMNS = ("completion", "output", "response")
INLINE_PICTURE = re.compile(r"<img>[^<>\s]+</img>")  # ms-swift names a picture's path or URL in this way.
HH_ASSISTANT_CUE = "\n\nAssistant:"  # The data set hh-rlhf holds a whole dialogue in one text, with these cues.
HH_HUMAN_CUE = "\n\nHuman:"


def with_prompt_column(row: Row) -> Row:
    """Returns the row with a `prompt` that is either plain text or a list of messages.

    If the row has a whole conversation instead, its closing answers become the `completion`, as the policy must not
    see them.
    """
    row = row | {column: _parse_json_object(row[column]) for column in VERL_OBJECT_COLUMNS if column in row}
    if row.get("prompt") is None and raw_conversation_in(row) is None:
        row = row | _prompt_from_other_columns(row)
    if row.get("prompt") is not None:
        return row | {"prompt": _checked_prompt(row["prompt"])}

    prompt, answers = split_off_closing_answers(as_messages(raw_conversation_in(row)))
    if answers and not row.get("completion"):
        row = row | {"completion": answers}
    return row | {"prompt": as_messages(prompt)}  # This raises if the conversation had nothing but answers.


def _checked_prompt(prompt: Any) -> str | list[Message]:
    """Returns plain text as it is, and any other prompt as messages. Reward functions get the prompt in this form."""
    try:
        messages = as_messages(prompt)
    except ValueError as error:
        raise ValueError(str(error).replace("messages is", "prompt is", 1)) from None  # Name the right column.
    is_plain_text = messages == [{"role": "user", "content": prompt}]
    return prompt if is_plain_text else messages


def _parse_json_object(value: Any) -> Any:
    """Returns the object that a table's cell holds as JSON. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _prompt_from_other_columns(row: Row) -> Row:
    """Returns a `prompt`, and any answers, from Alpaca's columns, from ms-swift's, or from a preference pair."""
    # `as_label` strips each column's name, and puts it in lower case.
    filled_columns = {as_label(name): value for name, value in row.items() if value not in (None, "")}
    if "instruction" in filled_columns or "query" in filled_columns:
        request_parts = [as_text(filled_columns[name]) for name in REQUEST_COLUMNS if name in filled_columns]
        if any(INLINE_PICTURE.search(part) for part in request_parts):
            raise ValueError("it names a picture between <img> tags, and a model can only be given text")
        new_columns: Row = {"prompt": "\n".join(request_parts)}
        answers = [filled_columns[name] for name in ANSWER_COLUMNS if name in filled_columns]
        if answers:
            new_columns["completion"] = answers[0]
        return new_columns
    if row.get("chosen") and row.get("rejected"):
        return _split_off_common_prompt(row["chosen"], row["rejected"])
    raise ValueError(f"it has neither prompt nor messages, only: {', '.join(row)}")


def _split_off_common_prompt(chosen: Any, rejected: Any) -> Row:
    """Returns the columns `prompt`, `chosen` and `rejected`, for a pair in which each side includes the prompt."""
    # A text may also spell out a list of messages, as a table's cell does. `embedded_value` returns that list, or None.
    if isinstance(chosen, str) and isinstance(rejected, str) and not embedded_value(chosen):
        return _split_texts(chosen, rejected)
    if isinstance(chosen, dict) or isinstance(rejected, dict):
        raise ValueError("chosen and rejected are single answers, so the row needs their prompt")
    return _split_conversations(as_messages(chosen), as_messages(rejected))


def _split_texts(chosen: str, rejected: str) -> Row:
    """Splits two of hh-rlhf's dialogues after the last cue for the assistant that they share."""
    common_start = os.path.commonprefix([chosen, rejected])
    before_cue, cue, _ = common_start.rpartition(HH_ASSISTANT_CUE)
    if not cue:
        raise ValueError("chosen and rejected are texts, so the row needs their prompt")
    prompt = before_cue + cue
    return {
        "prompt": prompt,
        "chosen": chosen.removeprefix(prompt).strip(),
        "rejected": rejected.removeprefix(prompt).strip(),
    }


def _split_conversations(chosen: list[Message], rejected: list[Message]) -> Row:
    """Splits two conversations after the turns that they share. Each keeps at least its last turn as its answer."""
    longest_prompt = min(len(chosen), len(rejected)) - 1
    prompt_length = 0
    while prompt_length < longest_prompt and is_same_turn(chosen[prompt_length], rejected[prompt_length]):
        prompt_length += 1
    if prompt_length == 0:
        raise ValueError("chosen and rejected begin differently, so the row needs their prompt")
    return {"prompt": chosen[:prompt_length], "chosen": chosen[prompt_length:], "rejected": rejected[prompt_length:]}


def raw_conversation_in(row: Row) -> Any:
    """Returns the row's whole conversation, unparsed, or None if it has none."""
    for column in CONVERSATION_COLUMNS:
        if row.get(column) is not None:
            return row[column]
    return None


def ground_truth(row: Row) -> Any:
    """Returns the `ground_truth` in verl's `reward_model`. A row without that object may have it as a column."""
    if isinstance(row.get("reward_model"), dict):
        return row["reward_model"].get("ground_truth")
    return row.get("ground_truth")


def split_off_closing_answers(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Returns the messages before the assistant's closing turns, and then those closing turns."""
    prompt_length = len(messages)
    while prompt_length and messages[prompt_length - 1]["role"] == "assistant":
        prompt_length -= 1
    return messages[:prompt_length], messages[prompt_length:]


def is_same_turn(first: Message, second: Message) -> bool:
    """Returns whether two messages have the same role, text and tool calls, whatever other fields they have."""
    return _compared_fields(first) == _compared_fields(second)


def _compared_fields(message: Message) -> object:
    called_functions = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"], called_functions


def equal_ignoring_case_and_spaces(first: str, second: str) -> bool:
    """Returns whether two texts are equal, whatever their letter case and spacing."""
    return "".join(first.split()).casefold() == "".join(second.split()).casefold()

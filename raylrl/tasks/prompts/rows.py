"""A row's prompt, in the layouts of TRL, verl, LlamaFactory and ms-swift."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, describe, embedded_value, unfolded

CONVERSATIONS = ("messages", "conversations")
COLUMNS = (
    "prompt",
    "completion",
    "system",
    "reference",
    "reward_model",
    "extra_info",
    "data_source",
    "ground_truth",
    "chosen",
    "rejected",
)
TEMPLATE_MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<(s|bos|start_of_turn)>|\[(INST|gMASK)\]")
INLINE_PICTURE = re.compile(r"<img>[^<>\s]+</img>")  # ms-swift's, with a path or a URL.
HH_CUE = "\n\nAssistant:"


def normalised(row: Row) -> Row:
    """With a `prompt` that is text or messages. A whole conversation's closing answers become its `completion`."""
    row = row | {key: _unpacked(row[key]) for key in ("reward_model", "extra_info") if key in row}
    if row.get("prompt") is None and conversation_in(row) is None:
        row = row | _from_other_columns(row)
    if (prompt := row.get("prompt")) is not None:
        try:
            messages = as_messages(prompt)
        except ValueError as error:
            raise ValueError(str(error).replace("messages is", "prompt is", 1)) from None
        return row | {"prompt": prompt if messages == [{"role": "user", "content": prompt}] else messages}
    asked, answers = split_answers(as_messages(conversation_in(row)))  # The policy must not see the answers.
    if answers and not row.get("completion"):
        row = row | {"completion": answers}
    return row | {"prompt": as_messages(asked)}


def conversation_in(row: Row) -> Any:
    """The row's whole conversation as it was given, or None."""
    return next((row[key] for key in CONVERSATIONS if row.get(key) is not None), None)


def split_answers(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The messages before the assistant's closing turns, and those turns."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end], messages[end:]


def _from_other_columns(row: Row) -> Row:
    """The `prompt` of a row that has none, from Alpaca's columns, from ms-swift's, or from a preference pair."""
    columns = {as_label(name): value for name, value in row.items() if value not in (None, "")}
    asked = [as_text(columns[name]) for name in ("instruction", "query", "input") if name in columns]
    if "instruction" in columns or "query" in columns:
        if any(map(INLINE_PICTURE.search, asked)):
            raise ValueError("it names a picture between <img> tags, and a model can only be given text")
        answers = [columns[name] for name in ("completion", "output", "response") if name in columns]
        return {"prompt": "\n".join(asked)} | ({"completion": answers[0]} if answers else {})
    if row.get("chosen") and row.get("rejected"):
        return _with_common_prompt(row["chosen"], row["rejected"])
    raise ValueError(f"it has neither prompt nor messages, only: {', '.join(row)}")


def _with_common_prompt(chosen: Any, rejected: Any) -> Row:
    """For a pair of whole conversations, or of hh-rlhf's whole texts."""
    if isinstance(chosen, str) and isinstance(rejected, str) and not embedded_value(chosen):
        prompt, cue, _ = os.path.commonprefix([chosen, rejected]).rpartition(HH_CUE)
        if not cue:
            raise ValueError("chosen and rejected are texts, so the row needs their prompt")
        start = len(prompt + cue)
        return {"prompt": prompt + cue, "chosen": chosen[start:].strip(), "rejected": rejected[start:].strip()}
    if isinstance(chosen, dict) or isinstance(rejected, dict):
        raise ValueError("chosen and rejected are single answers, so the row needs their prompt")
    first, second = as_messages(chosen), as_messages(rejected)
    shared = 0
    while shared < min(len(first), len(second)) - 1 and is_same_turn(first[shared], second[shared]):
        shared += 1
    if not shared:
        raise ValueError("chosen and rejected begin differently, so the row needs their prompt")
    return {"prompt": first[:shared], "chosen": first[shared:], "rejected": second[shared:]}


def is_same_turn(one: Message, other: Message) -> bool:
    """Whether two messages say the same, whatever else is noted on them."""
    return _what_it_says(one) == _what_it_says(other)


def _what_it_says(message: Message) -> object:
    return message["role"], message["content"], [call["function"] for call in message.get("tool_calls", [])]


def prompt_of(row: Row, offer: list[Message]) -> list[Message]:
    """As in TRL, the reply continues a last message from the assistant. `offer` replaces the row's own tools."""
    given = row["prompt"]
    if not isinstance(given, str):
        *turns, last = unfolded(given)
    elif TEMPLATE_MARKER.match(given):
        if _system_in(row).strip() not in given:
            raise ValueError("the prompt has been through a chat template, so its system column cannot be added to it")
        return [*offer, {"role": "user", "content": given, "is_templated": True}]
    else:
        *turns, last = history_in(row) + unfolded([{"role": "user", "content": given}])
    if turns and last["role"] == "assistant":
        if "tool_calls" in last or "reasoning_content" in last:
            raise ValueError("a prompt's last message is continued, so it can have neither tool calls nor reasoning")
        last = {"role": "prefill", "content": last["content"]}
    return in_setting(row, [*turns, last], offer)


def in_setting(row: Row, turns: list[Message], offer: list[Message]) -> list[Message]:
    """The turns with what the row's other columns add: its system message, its tools and its template's options."""
    own_offer, turns = (turns[:1], turns[1:]) if turns[0]["role"] == "tools" else ([], turns)
    if (system := _system_in(row)) and not any(turn["role"] == "system" for turn in turns):
        turns = [{"role": "system", "content": system}, *turns]
    if not offer and (tools := row.get("tools") or _functions_in(row)):
        offer = as_messages([{"role": "tools", "tools": tools}, {"role": "user", "content": "?"}])[:-1]
    first, *rest = [*(offer or own_offer), *turns]
    options = _template_options(row)
    return [first | {"chat_template_kwargs": options} if options else first, *rest]


def _system_in(row: Row) -> str:
    system = row.get("system") or row.get("system_prompt")
    return as_text(system) if system else ""


def _functions_in(row: Row) -> Any:
    """OpenAI's older name for tools. A column of that name that holds no schemas is only a column."""
    functions = row.get("functions")
    functions = embedded_value(functions) if isinstance(functions, str) else functions
    if isinstance(functions, list) and all(isinstance(entry, dict) and "parameters" in entry for entry in functions):
        return functions
    return None


def history_in(row: Row) -> list[Message]:
    """Alpaca's `history` is a list of pairs, each of a question and its answer. Any other is only a column."""
    pairs = row.get("history")
    pairs = embedded_value(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list):
        return []
    turns = []
    for pair in pairs:
        if not isinstance(pair, list) or [type(text) for text in pair] != [str, str]:
            return []
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns


def _template_options(row: Row) -> dict[str, Any]:
    options = {}
    if (thinks := row.get("enable_thinking")) is not None:  # verl's column.
        if as_label(thinks) not in ("true", "false"):
            raise ValueError(f"enable_thinking is {describe(thinks)}; expected true or false")
        options["enable_thinking"] = as_label(thinks) == "true"
    if given := row.get("chat_template_kwargs"):
        listed = embedded_value(given) if isinstance(given, str) else given
        if not isinstance(listed, dict):
            raise ValueError(f"chat_template_kwargs is {describe(given)}; expected an object")
        options |= {key: value for key, value in listed.items() if value is not None}  # Parquet adds nulls.
    return options


def ground_truth(row: Row) -> Any:
    """verl's, or else the column of that name."""
    return (row["reward_model"] if isinstance(row.get("reward_model"), dict) else row).get("ground_truth")


def _unpacked(value: Any) -> Any:
    """A table holds an object as JSON in a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    return value

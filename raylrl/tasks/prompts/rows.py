"""A row's prompt, in the layouts of TRL, verl, LlamaFactory and ms-swift."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, describe, embedded_value, messages_in, unfolded

CONVERSATIONS = ("messages", "conversations")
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
    asked = [as_text(columns[name]) for name in ("instruction", "query", "input", "context") if name in columns]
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


def prompt_of(row: Row, offer: list[Message], *, is_raw: bool = False) -> list[Message]:
    """As in TRL, the reply continues a last message from the assistant. `offer` replaces the row's own tools.

    A raw prompt goes through no chat template, so a dialogue in its text stays as it is.
    """
    given = row["prompt"]
    if not isinstance(given, str):
        *turns, last = given if is_raw else unfolded(given)
    elif TEMPLATE_MARKER.match(given):
        if _system_in(row).strip() not in given:
            raise ValueError("the prompt has been through a chat template, so its system column cannot be added to it")
        return [*offer, {"role": "user", "content": given, "is_templated": True}]
    else:
        asked = [{"role": "user", "content": given}] if is_raw else _dialogue_in(given, row)
        *turns, last = _leading_up_to(given, row) or history_in(row) + asked
    if turns and last["role"] == "assistant":
        if "tool_calls" in last or "reasoning_content" in last:
            raise ValueError("a prompt's last message is continued, so it can have neither tool calls nor reasoning")
        last = {"role": "prefill", "content": last["content"]}
    return in_setting(row, [*turns, last], offer)


def _dialogue_in(text: str, row: Row) -> list[Message]:
    """An answer that a folded dialogue has begun is kept if the row's completion goes on from it."""
    turns = unfolded([{"role": "user", "content": text}])
    _, has_cue, begun = text.rpartition(HH_CUE)
    is_folded = has_cue and turns[-1]["content"] != text
    if is_folded and begun.strip() and "\n\nHuman:" not in begun and row.get("completion"):
        turns.append({"role": "assistant", "content": begun.lstrip()})
    return turns


def _leading_up_to(text: str, row: Row) -> list[Message]:
    """The row's conversation up to the question that its `prompt` repeats, as in UltraChat. Empty if there is none."""
    if not (given := messages_in(conversation_in(row))):
        return []
    conversation, is_found = as_messages(given), False
    for place, message in enumerate(conversation):
        is_found = is_found or is_same_text(message["content"], text)  # No Robots repeats the system message.
        if is_found and message["role"] == "user":
            return conversation[: place + 1]
    return []


def is_same_text(one: str, other: str) -> bool:
    """Whatever their letter case and spacing."""
    return "".join(one.split()).casefold() == "".join(other.split()).casefold()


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
    first = row["prompt"][0]
    own = first["content"] if isinstance(first, dict) and first["role"] == "system" else None
    system = own or row.get("system") or row.get("system_prompt")
    return as_text(system) if system else ""


def _functions_in(row: Row) -> Any:
    """OpenAI's older name for tools. A column of that name that holds no schemas is only a column."""
    functions = row.get("functions")
    functions = embedded_value(functions) if isinstance(functions, str) else functions
    if isinstance(functions, list) and all(isinstance(entry, dict) and "parameters" in entry for entry in functions):
        return functions
    return None


def history_in(row: Row) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of a question and its answer. Any other is only a column."""
    if not (given := row.get("history")):
        return []
    if messages := messages_in(given):
        return as_messages(messages)
    pairs = embedded_value(given) if isinstance(given, str) else given
    turns = []
    for pair in pairs if isinstance(pairs, list) else []:
        if not isinstance(pair, list) or len(pair) != 2 or not isinstance(pair[0], str):
            return []
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": as_text(pair[1])}]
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

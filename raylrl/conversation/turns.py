"""Parses one message into turns, whichever library or provider wrote it. No field is dropped unless it is null.

A *message* is a dictionary as a data file holds it, and a `Turn` is what one speaker says. Usually one message is one
turn. But Anthropic puts tools' results inside the user's message, and ShareGPT gives a tool call a message of its own.
A turn's *weight* is its loss mask in supervised training: 1 if the turn is taught, and 0 if it is only context.

The functions here pop each field that they have read from a message's `fields`. What remains is kept in `Turn.fields`.
`message_number` counts from 1, and names the message in errors. `describe` shows a value briefly in an error, and
`as_label` strips a value's text and puts it in lower case. `as_text` leaves a string as it is, and gives any other
value as JSON. The setting `data.roles` renames a file's speakers before its messages come here.
"""

import json
import re
from typing import Any

from raylrl.conversation.tools import read_tool_calls
from raylrl.conversation.types import Attachment, Turn
from raylrl.values import as_label, as_text, describe

# ShareGPT and ms-swift have messages whose whole content is a tool call's JSON. This is our name for their role.
CALL_ROLE = "call"
SPELLINGS_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    CALL_ROLE: ("function_call", "tool_call"),
}


def _role_by_spelling() -> dict[str, str]:
    roles = {}
    for role, spellings in SPELLINGS_OF_ROLES.items():
        for spelling in spellings:
            roles[spelling] = role
    return roles


ROLE_BY_SPELLING = _role_by_spelling()
SHAREGPT_KEY_BY_STANDARD_KEY = {"role": "from", "content": "value"}

# Libraries give the same field different names.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TOOL_CALL_KEYS = ("tool_calls", "function_call")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale", "loss", "train", "training")
INVERTED_WEIGHT_KEY = "masked"  # In torchtune, a masked turn is one that is not taught.
CHARACTER_WEIGHT_KEYS = ("train_detail", "training_detail", "train_details")  # Axolotl weights ranges of characters.
ATTACHMENT_KEYS = ("image", "images", "video", "videos", "audio", "audios")

# A message's content may be a list of parts, such as {"type": "text", "text": "Hello"}.
TEXT_PART_TYPES = ("text", "input_text", "output_text")
TEXT_PART_KEYS = {"type", "text", "value", "annotations", "cache_control"}
CALL_PART_TYPES = ("tool_use", "tool_call")

WEIGHT_BY_TRUTH_VALUE = {"true": 1.0, "false": 0.0}
REASONING_THEN_ANSWER = re.compile(r"\s*<think>(?P<reasoning>.*?)</think>(?P<answer>.*)", re.DOTALL)


def normalized_fields(message: Any, message_number: int) -> dict[str, Any]:
    """Returns a copy of the message with `role` and `content` under those names, and without its null fields.

    A table gives each message a null for every field that only other messages have.
    """
    if not isinstance(message, dict):
        raise ValueError(f"message {message_number} is {describe(message)}; expected an object with role and content")
    fields = {str(key): value for key, value in message.items() if value is not None}
    if "role" not in message or "content" not in message:  # The keys may be spelled like "Role" or "content ".
        fields = {key.strip().lower(): value for key, value in fields.items()}
    for standard_key, sharegpt_key in SHAREGPT_KEY_BY_STANDARD_KEY.items():
        if standard_key not in fields and sharegpt_key in fields:
            fields[standard_key] = fields.pop(sharegpt_key)
    return fields


def add_message(turns: list[Turn], fields: dict[str, Any], message_number: int) -> None:
    """Parses the message that has these `fields`, and adds it to `turns`. Raises ValueError for a bad message."""
    role = _pop_role(fields, message_number)
    content = fields.pop("content", None)
    speaker = "assistant" if role == CALL_ROLE else role
    turn = Turn(speaker, weight=_pop_weight(fields, message_number))
    if speaker == "assistant":
        _move_reasoning_into_turn(turn, fields, message_number)
        _move_calls_into_turn(turn, fields, message_number)

    tool_results: list[Turn] = []
    if role == CALL_ROLE:
        _add_calls_from_content(turn, content, message_number)
    elif _is_list_of_parts(content, role):
        tool_results = _add_parts(turn, content, message_number)
    elif isinstance(content, str) or (role == "tool" and content is not None):
        turn.parts.append(as_text(content))
    else:
        # Content may be missing where the turn has something else. OLMo keeps its calls in `function_calls`.
        may_lack_content = not turn.is_empty or "function_calls" in fields
        if content is not None or not may_lack_content:
            raise ValueError(f"message {message_number} has content {describe(content)}; expected text")

    if speaker != "assistant" and (turn.calls or turn.reasoning or any(fields.get(key) for key in TOOL_CALL_KEYS)):
        raise ValueError(f"message {message_number} has tool calls or reasoning, which only the assistant's can have")

    for key in ATTACHMENT_KEYS:
        source = fields.pop(key, None)
        if source:
            turn.parts.append(Attachment(key, source))
    if fields:
        # A table may hold values that JSON lacks, such as dates. The round trip turns those into text, as messages are
        # later saved in JSON files.
        turn.fields = json.loads(json.dumps(fields, default=str))

    turns.extend(tool_results)
    held_only_tool_results = bool(tool_results) and turn.is_empty
    if role == CALL_ROLE and turns and turns[-1].role == "assistant":
        _merge_into_previous_turn(turns[-1], turn, message_number)
    elif not held_only_tool_results:
        turns.append(turn)


def _pop_role(fields: dict[str, Any], message_number: int) -> str:
    spelling = fields.pop("role", None)
    role = ROLE_BY_SPELLING.get(as_label(spelling))
    if role is None:
        expected = 'expected "system", "user" or "assistant", or one that data.roles names'
        raise ValueError(f"message {message_number} has role {describe(spelling)}; {expected}")
    return role


def _pop_weight(fields: dict[str, Any], message_number: int) -> float | None:
    """Returns the weight that a message or a part gives under any library's key, or None if it gives none."""
    for key in CHARACTER_WEIGHT_KEYS:
        if fields.pop(key, None):
            raise ValueError(f"message {message_number} has {key}, and a turn can only be taught whole or not at all")
    weights = set()
    for key in (*WEIGHT_KEYS, INVERTED_WEIGHT_KEY):
        value = fields.pop(key, None)
        if value is None:
            continue
        try:
            weight = float(WEIGHT_BY_TRUTH_VALUE.get(as_label(value), value))  # A boolean or a number, or its text.
        except (TypeError, ValueError):
            raise ValueError(f"message {message_number} has {key} {describe(value)}; expected 0 or 1") from None
        if key == INVERTED_WEIGHT_KEY:
            weight = 1 - weight
        weights.add(weight)
    if len(weights) > 1:
        raise ValueError(f"message {message_number} has marks that disagree on whether it is to be taught")
    return weights.pop() if weights else None


def _effective_weight(weight: float | None) -> float:
    """Returns the weight, or 1 for a turn or a part that gives none."""
    return 1 if weight is None else weight


def _move_reasoning_into_turn(turn: Turn, fields: dict[str, Any], message_number: int) -> None:
    """Pops the message's reasoning from `fields`, under any library's key, and sets `turn.reasoning`."""
    for key in REASONING_KEYS:
        reasoning = fields.pop(key, "")
        if _is_list_of_parts(reasoning, turn.role):
            # The parts are read into a scratch turn, from which only their text and their weight are taken.
            reasoning_turn = Turn(turn.role, weight=turn.weight)
            _add_parts(reasoning_turn, reasoning, message_number)
            reasoning = reasoning_turn.reasoning + reasoning_turn.text
            if reasoning_turn.weight not in (turn.weight, 1):  # Only the reasoning is masked.
                raise _partly_taught_error(message_number)
        if not isinstance(reasoning, str):
            raise ValueError(f"message {message_number} has {key} {describe(reasoning)}; expected text")
        if not reasoning:
            continue
        if turn.reasoning and turn.reasoning != reasoning:
            raise ValueError(f"message {message_number} has two different reasonings, of which {key} is one")
        turn.reasoning = reasoning


def _move_calls_into_turn(turn: Turn, fields: dict[str, Any], message_number: int) -> None:
    for key in TOOL_CALL_KEYS:
        calls = fields.pop(key, None)
        if calls:
            turn.calls += read_tool_calls(calls, message_number)


def _add_calls_from_content(turn: Turn, content: Any, message_number: int) -> None:
    """Adds the calls that are the content of a message with `CALL_ROLE`. Reasoning in think tags may precede them."""
    if isinstance(content, str):
        match = REASONING_THEN_ANSWER.fullmatch(content)
        if match:
            turn.reasoning = match["reasoning"].strip("\n")
            content = match["answer"]
    turn.calls += read_tool_calls(content, message_number)


def _merge_into_previous_turn(previous_turn: Turn, call_turn: Turn, message_number: int) -> None:
    """Merges a `CALL_ROLE` message into the assistant's turn just before it, since both are one turn's output."""
    if call_turn.weight is not None and call_turn.weight != _effective_weight(previous_turn.weight):
        raise _partly_taught_error(message_number)
    previous_turn.reasoning += call_turn.reasoning
    previous_turn.calls += call_turn.calls
    previous_turn.parts += call_turn.parts
    previous_turn.fields = call_turn.fields | previous_turn.fields


def _is_list_of_parts(content: Any, role: str) -> bool:
    """Returns whether `content` is a list of content parts, such as [{"type": "text", "text": "Hello"}]."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    if role != "tool":
        return all("type" in part or "text" in part for part in content)
    # A tool may return a list of objects as its data, so a tool's content is held to a stricter test.
    return bool(content) and all(_is_surely_a_part(part) for part in content)


def _is_surely_a_part(part: dict[str, Any]) -> bool:
    """Returns whether an object is a text part with no other data in it, or has the type of an attachment."""
    if part.get("type") in TEXT_PART_TYPES:
        keys = {key for key, value in part.items() if value is not None}
        return keys <= TEXT_PART_KEYS
    return str(part.get("type")).startswith((*ATTACHMENT_KEYS, "input_image"))


def _add_parts(turn: Turn, parts: list[dict[str, Any]], message_number: int) -> list[Turn]:
    """Adds the parts of a message's content to `turn`. Returns any tools' results among them, as turns of their own."""
    tool_results: list[Turn] = []
    weights = set()
    for part in parts:
        part_type = part.get("type") or "text"
        part_weight = _pop_weight(dict(part), message_number)  # It pops from a copy, as `part` is the caller's data.
        weights.add(turn.weight if part_weight is None else part_weight)

        if part_type in TEXT_PART_TYPES:
            text = _text_of_part(part, message_number)
            if turn.role == "tool" and turn.parts:  # Each further part of a tool's result begins a new line.
                text = "\n" + text
            turn.parts.append(text)
        elif part_type in REASONING_KEYS:
            turn.reasoning += _text_of_part(part, message_number)
        elif part_type in CALL_PART_TYPES:
            turn.calls += read_tool_calls(part.get("value") or part, message_number)
        elif part_type == "tool_result":
            result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            add_message(tool_results, normalized_fields(result, message_number), message_number)
        else:
            attachment_kind = str(part_type)
            turn.parts.append(Attachment(attachment_kind, source=part.get(attachment_kind)))

    effective_weights = {_effective_weight(weight) for weight in weights}
    if len(effective_weights) > 1:
        raise _partly_taught_error(message_number)
    stated_weights = weights - {None}
    if stated_weights:
        turn.weight = stated_weights.pop()
    return tool_results


def _text_of_part(part: dict[str, Any], message_number: int) -> str:
    for key in ("text", "value", "content", *REASONING_KEYS):
        text = part.get(key)
        if isinstance(text, str):
            return text
    raise ValueError(f"message {message_number} has the part {describe(part)}; expected one with text")


def _partly_taught_error(message_number: int) -> ValueError:
    return ValueError(f"message {message_number} marks only a part of a turn to be taught, and a turn is taught whole")

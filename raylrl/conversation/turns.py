"""One message as turns, whichever library or provider wrote it. No field is dropped unless it is null."""

import json
import re
from typing import Any

from raylrl.conversation.tools import read_calls
from raylrl.conversation.types import Attachment, Turn
from raylrl.values import as_label, as_text, describe

CALL = "call"  # ShareGPT and ms-swift give a call a message of its own, whose content is the call's JSON.
SPELLINGS_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    CALL: ("function_call", "tool_call"),
}
ROLES = {spelling: role for role, spellings in SPELLINGS_OF_ROLES.items() for spelling in spellings}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale", "loss", "train", "training")
PART_WEIGHT_KEYS = ("train_detail", "training_detail", "train_details")  # Axolotl's, with ranges of characters.
ATTACHMENT_KEYS = ("image", "images", "video", "videos", "audio", "audios")
TEXT_PARTS = ("text", "input_text", "output_text")
TRUTHS = {"true": 1.0, "false": 0.0}
THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def with_plain_keys(message: Any, number: int) -> dict[str, Any]:
    """A copy without nulls, which tables add, and with `role` and `content` under those names."""
    if not isinstance(message, dict):
        raise ValueError(f"message {number} is {describe(message)}; expected an object with role and content")
    fields = {str(key): value for key, value in message.items() if value is not None}
    if "role" not in message or "content" not in message:
        fields = {key.strip().lower(): value for key, value in fields.items()}
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in fields and sharegpts in fields:
            fields[ours] = fields.pop(sharegpts)
    return fields


def add_message(turns: list[Turn], fields: dict[str, Any], number: int) -> None:
    """Adds the message that has these `fields` to the conversation's `turns`. It uses `fields` up."""
    given_role, content = fields.pop("role", None), fields.pop("content", None)
    role = ROLES.get(as_label(given_role))
    if role is None:
        expected = 'expected "system", "user" or "assistant", or one that data.roles names'
        raise ValueError(f"message {number} has role {describe(given_role)}; {expected}")

    turn = Turn("assistant" if role == CALL else role, weight=_pop_weight(fields, number))
    if turn.role == "assistant":
        _take_reasoning_and_calls(turn, fields, number)
    results: list[Turn] = []
    if role == CALL:
        _take_written_calls(turn, content, number)
    elif _is_parts(content, role):
        results = _take_parts(turn, content, number)
    elif isinstance(content, str) or (role == "tool" and content is not None):
        turn.parts.append(as_text(content))
    elif content is not None or (turn.is_empty and "function_calls" not in fields):
        raise ValueError(f"message {number} has content {describe(content)}; expected text")
    if turn.role != "assistant" and (turn.calls or turn.reasoning or any(map(fields.get, CALL_KEYS))):
        raise ValueError(f"message {number} has tool calls or reasoning, which only the assistant's can have")

    for key in ATTACHMENT_KEYS:
        if source := fields.pop(key, None):
            turn.parts.append(Attachment(key, source))
    if fields:  # A table may give dates and the like, and messages go into JSON files.
        turn.fields = json.loads(json.dumps(fields, default=str))

    turns += results
    if role == CALL and turns and turns[-1].role == "assistant":
        _join_calls(turns[-1], turn, number)
    elif not (results and turn.is_empty):
        turns.append(turn)


def _pop_weight(fields: dict[str, Any], number: int) -> float | None:
    """Libraries mark the turns to teach under many names. torchtune's `masked` means the opposite of the others."""
    for key in PART_WEIGHT_KEYS:
        if fields.pop(key, None):
            raise ValueError(f"message {number} has {key}, and a turn can only be taught whole or not at all")
    weights = set()
    for key in (*WEIGHT_KEYS, "masked"):
        if (given := fields.pop(key, None)) is None:
            continue
        try:
            weight = float(TRUTHS.get(as_label(given), given))
        except (TypeError, ValueError):
            raise ValueError(f"message {number} has {key} {describe(given)}; expected 0 or 1") from None
        weights.add(1 - weight if key == "masked" else weight)
    if len(weights) > 1:
        raise ValueError(f"message {number} has marks that disagree on whether it is to be taught")
    return weights.pop() if weights else None


def _take_reasoning_and_calls(turn: Turn, fields: dict[str, Any], number: int) -> None:
    for key in REASONING_KEYS:
        reasoning = fields.pop(key, "")
        if _is_parts(reasoning, turn.role):
            inner = Turn(turn.role, weight=turn.weight)
            _take_parts(inner, reasoning, number)
            reasoning = inner.reasoning + inner.text
            if inner.weight not in (turn.weight, 1):
                raise _partly_taught(number)
        if not isinstance(reasoning, str):
            raise ValueError(f"message {number} has {key} {describe(reasoning)}; expected text")
        if reasoning and turn.reasoning not in ("", reasoning):
            raise ValueError(f"message {number} has two different reasonings, of which {key} is one")
        turn.reasoning = reasoning or turn.reasoning
    for key in CALL_KEYS:
        if calls := fields.pop(key, None):
            turn.calls += read_calls(calls, number)


def _take_written_calls(turn: Turn, content: Any, number: int) -> None:
    if isinstance(content, str) and (thought := THINKING.fullmatch(content)):
        turn.reasoning, content = thought[1].strip("\n"), thought[2]
    turn.calls += read_calls(content, number)


def _join_calls(before: Turn, turn: Turn, number: int) -> None:
    """A message of calls belongs to the assistant's turn before it, as nobody else has spoken in between."""
    if turn.weight is not None and turn.weight != (1 if before.weight is None else before.weight):
        raise _partly_taught(number)
    before.reasoning += turn.reasoning
    before.calls += turn.calls
    before.parts += turn.parts
    before.fields = turn.fields | before.fields


def _is_parts(content: Any, role: str) -> bool:
    """A tool may also return a list of objects of its own, which is data and no list of parts."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    if role != "tool":
        return all("type" in part or "text" in part for part in content)
    return bool(content) and all(map(_is_surely_a_part, content))


def _is_surely_a_part(part: dict[str, Any]) -> bool:
    keys = {key for key, value in part.items() if value is not None}
    if part.get("type") in TEXT_PARTS:
        return keys <= {"type", "text", "value", "annotations", "cache_control"}
    return str(part.get("type")).startswith((*ATTACHMENT_KEYS, "input_image"))


def _take_parts(turn: Turn, parts: list[dict[str, Any]], number: int) -> list[Turn]:
    """Returns the tools' results among the parts, which Anthropic puts in the user's message."""
    results: list[Turn] = []
    weights = set()
    for part in parts:
        kind = part.get("type") or "text"
        weight = _pop_weight(dict(part), number)
        weights.add(turn.weight if weight is None else weight)
        if kind in TEXT_PARTS:
            is_further_result = turn.role == "tool" and turn.parts
            turn.parts.append(("\n" if is_further_result else "") + _text_of(part, number))
        elif kind in REASONING_KEYS:
            turn.reasoning += _text_of(part, number)
        elif kind in ("tool_use", "tool_call"):
            turn.calls += read_calls(part.get("value") or part, number)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            add_message(results, with_plain_keys(result, number), number)
        else:
            turn.parts.append(Attachment(str(kind), part.get(str(kind))))
    if len({1 if weight is None else weight for weight in weights}) > 1:
        raise _partly_taught(number)
    if marked := weights - {None}:
        turn.weight = marked.pop()
    return results


def _text_of(part: dict[str, Any], number: int) -> str:
    for key in ("text", "value", "content", *REASONING_KEYS):
        if isinstance(text := part.get(key), str):
            return text
    raise ValueError(f"message {number} has the part {describe(part)}; expected one with text")


def _partly_taught(number: int) -> ValueError:
    return ValueError(f"message {number} marks only a part of a turn to be taught, and a turn is taught whole")

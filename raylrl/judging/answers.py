"""What all answers have in common: reasoning that comes first, and JSON that may need repair."""

import json
import re
from typing import Any

import json_repair

REASONING = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)
END_TOKENS = 2


def without_reasoning(text: str) -> str:
    # Some chat templates open the reasoning themselves, so only its end is in the answer.
    return REASONING.sub("", text).rpartition("</think>")[2]


def read_json(text: str) -> Any:
    """The JSON in a model's answer, after any reasoning, repaired if need be. None if there is none.

    Several values come as a list.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        value = json_repair.loads(without_reasoning(text))
    except (ValueError, RecursionError):
        return None
    return None if value == "" else value


def free_text(characters: str, frame: str, max_tokens: int) -> str:
    """A pattern for reasoning that fits in `max_tokens` beside `frame`, even at one character to a token."""
    return f"{characters}{{0,{max(max_tokens - len(frame) - END_TOKENS, 0)}}}"


def thinking(ending: str, max_tokens: int) -> str:
    """A pattern for reasoning in its tags, which leaves room for `ending`."""
    return "<think>" + free_text(r"[\n -;=-~]", f"<think></think>{ending}", max_tokens) + "</think>"

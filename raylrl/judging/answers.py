"""What all answers have in common: reasoning that comes first, and JSON that may need repair."""

import json
import re
from typing import Any

import json_repair

FENCE = re.compile(r"\A```(json)?|```\Z")
OBJECT_START = re.compile(r"\{\s*+[\"']")
END_TOKENS = 2


def without_reasoning(text: str) -> str:
    # Some chat templates open the reasoning themselves, so only its end is in the answer.
    answer = text.rpartition("</think>")[2]
    return "" if answer.lstrip().startswith("<think>") else answer


def read_json(text: str) -> Any:
    """The JSON in a model's answer, after any reasoning, repaired if need be. None if there is none.

    Several objects amid prose are merged.
    """
    try:
        return json.loads(FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        pass
    answer = FENCE.sub("", without_reasoning(text).strip()).strip()
    start = None if answer.startswith("[") else OBJECT_START.search(answer)
    try:
        value = json_repair.loads(answer[start.start() if start else 0 :])
    except (ValueError, RecursionError):
        return None
    if start and isinstance(value, list):
        return {key: it for part in value if isinstance(part, dict) for key, it in part.items()}
    return None if value == "" else value


def free_text(characters: str, frame: str, max_tokens: int) -> str:
    """A pattern for reasoning that fits in `max_tokens` beside `frame`, even at one character to a token."""
    return f"{characters}{{0,{max(max_tokens - len(frame) - END_TOKENS, 0)}}}"


def thinking(ending: str, max_tokens: int) -> str:
    """A pattern for reasoning in its tags, which leaves room for `ending`."""
    return "<think>" + free_text(r"[\n -;=-~]", f"<think></think>{ending}", max_tokens) + "</think>"

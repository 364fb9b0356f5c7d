"""The reflection: the prompt that asks for it, and how it is read."""

import json
import re
from collections.abc import Sequence
from typing import Any

from raylrl import Message, quoted, read_json

KEYS = ("user_preferences_reasoning", "agent_notes")
SPEAKERS = {"user": "User", "assistant": "Assistant"}
# Models forget to escape these, and JSON would read \frac as a form feed and "rac".
LATEX = re.compile(r"(?<!\\)\\(?=[bf][a-z]|(times|text|theta|tan|right|neq)\b)")
NO_NOTES = "None yet."


def reflection_prompt(instruction: str, notes: str, conversation: Sequence[Message]) -> list[Message]:
    material: Any = {"notes": notes or NO_NOTES, "conversation": transcript(conversation)}
    return [{"role": "user", "content": f"{instruction}\n\n{quoted(material)}"}]


def transcript(conversation: Sequence[Message]) -> list[Message]:
    return [it | {"role": SPEAKERS[it["role"]]} for it in conversation if it["role"] in SPEAKERS]


def fields_of(answer: str) -> dict[str, str]:
    """The non-empty values of the JSON object in a model's answer, as text. Anything but an object has none."""
    parsed = read_json(LATEX.sub(r"\\\\", answer))
    return {key: text for key, it in parsed.items() if (text := as_text(it))} if isinstance(parsed, dict) else {}


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return json.dumps(value, ensure_ascii=False) if any(map(as_text, parts)) else ""
    return "" if value is None else str(value).strip()


def is_true(value: Any) -> bool:
    return str(value).strip().lower() == "true"

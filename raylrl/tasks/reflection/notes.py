"""Asks for a reflection, and reads it. A reflection is a JSON object with reasoning, and then notes on a user."""

import json
import re
from collections.abc import Sequence
from typing import Any

from raylrl import Message, quoted, read_json

REFLECTION_KEYS = ("user_preferences_reasoning", "agent_notes")
SPEAKER_BY_ROLE = {"user": "User", "assistant": "Assistant"}
# The single backslash of a LaTeX command that begins like one of JSON's escapes. Models forget to escape it, and JSON
# then reads \frac as a form feed and "rac". After \t, \r and \n only known commands match, as those are often meant.
UNESCAPED_LATEX_BACKSLASH = re.compile(r"(?<!\\)\\(?=[bf][a-z]|(times|text|theta|tan|right|neq)\b)")
NO_NOTES = "None yet."


def reflection_prompt(instruction: str, notes: str, conversation: Sequence[Message]) -> list[Message]:
    """Returns the prompt that asks a model to update `notes` after a conversation."""
    material: Any = {"notes": notes or NO_NOTES, "conversation": with_speaker_labels(conversation)}
    escaped_sections = quoted(material)  # This is one text, with each value between tags named by its key.
    return [{"role": "user", "content": f"{instruction}\n\n{escaped_sections}"}]


def with_speaker_labels(conversation: Sequence[Message]) -> list[Message]:
    """Returns only the user's and the assistant's messages, with "User" and "Assistant" as their roles."""
    messages = []
    for message in conversation:
        if message["role"] in SPEAKER_BY_ROLE:
            messages.append(message | {"role": SPEAKER_BY_ROLE[message["role"]]})
    return messages


def parse_json_fields(answer: str) -> dict[str, str]:
    """Returns the non-empty values of the JSON object in a model's answer, as text. With no object, returns {}."""
    escaped_answer = UNESCAPED_LATEX_BACKSLASH.sub(r"\\\\", answer)
    parsed = read_json(escaped_answer)  # This repairs malformed JSON.
    if not isinstance(parsed, dict):
        return {}
    fields = {}
    for key, value in parsed.items():
        text = json_value_as_text(value)
        if text:
            fields[key] = text
    return fields


def json_value_as_text(value: Any) -> str:
    """Returns a JSON value as stripped text. The text is empty for null, and for a list or object with no content."""
    if value is None:
        return ""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        has_content = any(map(json_value_as_text, items))
        return json.dumps(value, ensure_ascii=False) if has_content else ""
    return str(value).strip()

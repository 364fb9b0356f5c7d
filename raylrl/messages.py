"""A conversation as tasks and chat templates see it: a list of messages, each a plain dictionary."""

import re
from collections.abc import Sequence
from typing import Any

from raylrl.conversation.reading import read_conversation
from raylrl.conversation.types import Message

FOLDED_DIALOGUE = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# On a prompt's first message: options for the chat template, and whether the text has been through one already.
FOR_THE_TEMPLATE = ("chat_template_kwargs", "is_templated")


def as_messages(conversation: Any, *, reasoning: bool = True) -> list[Message]:
    """A conversation in any layout as messages. A plain string is one user turn. Raises ValueError for a bad one.

    Each message keeps all of its fields. With `reasoning=False`, the assistant's turns lose their reasoning.
    """
    if isinstance(conversation, str) and not conversation.lstrip().startswith("["):
        conversation = [{"role": "user", "content": conversation}]
    if _is_plain(conversation):
        return [{"role": message["role"], "content": message["content"]} for message in conversation]
    parsed = read_conversation(conversation)
    if not reasoning:
        for turn in parsed.turns:
            turn.reasoning = ""
    return parsed.messages()


def _is_plain(conversation: Any) -> bool:
    """Whether it is valid as it stands, and has only roles and texts. Nearly all are, and this is quick to see."""
    if not isinstance(conversation, list) or not conversation:
        return False
    for place, message in enumerate(conversation):
        if type(message) is not dict or len(message) != 2 or type(message.get("content")) is not str:
            return False
        role = message.get("role")
        if role not in ("user", "assistant") and not (role == "system" and place == 0):
            return False
    return bool(conversation[0]["content"].strip())


def as_turns(messages: Sequence[Message] | str) -> list[Message]:
    """What a task's code passes as a prompt. Here a string is always one user turn."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else as_messages(messages)


def unfolded(prompt: list[Message]) -> list[Message]:
    """The turns of a whole dialogue that stands in one, as in hh-rlhf, without its last answer. Any other as it is."""
    *turns, last = prompt
    if any(turn["role"] != "system" for turn in turns) or not FOLDED_DIALOGUE.match(last["content"]):
        return prompt
    _, *pieces = SPEAKER.split(last["content"])
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        turns.append({"role": "user" if speaker == "Human" else "assistant", "content": text.strip()})
    while turns[-1]["role"] == "assistant":
        turns.pop()
    return turns


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """The turns, and the text with which the reply is made to begin."""
    return (messages[:-1], messages[-1]["content"]) if messages[-1]["role"] == "prefill" else (messages, "")


def with_system(messages: list[Message], text: str | None) -> list[Message]:
    """With `text` as the system message, unless the prompt has one, or has been through a template."""
    if not text or any(message["role"] == "system" or message.get("is_templated") for message in messages):
        return messages
    if messages[0]["role"] == "tools":
        return [messages[0], {"role": "system", "content": text}, *messages[1:]]
    options = {key: value for key, value in messages[0].items() if key in FOR_THE_TEMPLATE}
    return [{"role": "system", "content": text} | options, *messages]


def without_system(messages: list[Message]) -> list[Message]:
    """For a model that has no system role."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [first | {"role": "user"}, *rest]


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tools" or "tool_calls" in message for message in messages)


def joined_parts(content: Any, between: str) -> Any:
    """A list of text parts as one text. Any other content as it is."""
    if not isinstance(content, list):
        return content
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return between.join(part["text"] for part in content)
    return content

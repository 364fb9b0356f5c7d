"""Helpers for a conversation as tasks and chat templates see it: a list of messages, each a plain dictionary.

Beside the usual roles, a list may have two of raylrl's own. A first message with the role "tools" lists the tools on
offer. A last message with the role "prefill" holds the text with which the next reply is made to begin.
"""

import re
from collections.abc import Sequence
from typing import Any

from raylrl.conversation.reading import read_conversation
from raylrl.conversation.types import Message

# Some data sets, such as hh-rlhf, hold a whole dialogue in one text: "Human: ...\n\nAssistant: ...".
DIALOGUE_IN_ONE_TEXT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
SPEAKER_LABEL = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# These fields are read only from a prompt's first message. The first holds keyword arguments for the chat template.
# The second says that the message's text has been through a chat template already.
TEMPLATE_FIELDS = ("chat_template_kwargs", "is_templated")


def as_messages(conversation: Any, *, reasoning: bool = True) -> list[Message]:
    """Returns a conversation in any supported layout as a list of messages. Raises ValueError for a bad one.

    A plain string is one user turn. Each message keeps all of its fields. With `reasoning=False`, the assistant's
    turns lose their reasoning.
    """
    # A string that starts with "[" may be a list of messages written as text, so it is left to `read_conversation`.
    if isinstance(conversation, str) and not conversation.lstrip().startswith("["):
        conversation = [{"role": "user", "content": conversation}]
    if _needs_no_parsing(conversation):
        return [{"role": message["role"], "content": message["content"]} for message in conversation]
    parsed = read_conversation(conversation)
    if not reasoning:
        for turn in parsed.turns:
            turn.reasoning = ""
    return parsed.messages()


def _needs_no_parsing(conversation: Any) -> bool:
    """Returns whether this is a valid list of messages that each have only a role and a text.

    Nearly all conversations are like that, and can skip the slower parser.
    """
    if not isinstance(conversation, list) or not conversation:
        return False
    for index, message in enumerate(conversation):
        if type(message) is not dict or message.keys() != {"role", "content"} or type(message["content"]) is not str:
            return False
        allowed_roles = ("system", "user", "assistant") if index == 0 else ("user", "assistant")
        if message["role"] not in allowed_roles:
            return False
    # If the first text is blank, the parser has to decide whether the whole conversation is empty, which is an error.
    return bool(conversation[0]["content"].strip())


def prompt_as_messages(messages: Sequence[Message] | str) -> list[Message]:
    """Returns a prompt that a task's code has passed, as a list of messages.

    Unlike in `as_messages`, a string is always one user turn, even if it looks like a list of messages in JSON.
    """
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    return as_messages(messages)


def unfolded(prompt: list[Message]) -> list[Message]:
    """Splits a message that holds a whole "Human: ... Assistant: ..." dialogue into turns, and drops its last answer.

    Only system messages may precede that message. They are kept, and so are its options for the chat template. Any
    other prompt is returned unchanged.
    """
    *turns, last_message = prompt
    if any(turn["role"] != "system" for turn in turns) or not DIALOGUE_IN_ONE_TEXT.match(last_message["content"]):
        return prompt
    # Splitting gives the text before the first label, and then each speaker followed by that speaker's text.
    _, *pieces = SPEAKER_LABEL.split(last_message["content"])
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        turns.append({"role": role, "content": text.strip()})
    while turns[-1]["role"] == "assistant":
        turns.pop()
    if "chat_template_kwargs" in last_message:
        turns[0] = {"chat_template_kwargs": last_message["chat_template_kwargs"]} | turns[0]
    return turns


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """Returns the messages without any prefill, and the prefill's text, which is empty if there is none."""
    if messages[-1]["role"] == "prefill":
        return messages[:-1], messages[-1]["content"]
    return messages, ""


def with_default_system_message(messages: list[Message], text: str | None) -> list[Message]:
    """Returns the messages with `text` added as their system message.

    They are returned unchanged if they have a system message already, or have been through a chat template.
    """
    if not text or any(message["role"] == "system" or message.get("is_templated") for message in messages):
        return messages
    system_message = {"role": "system", "content": text}
    first_message = messages[0]
    if first_message["role"] == "tools":
        return [first_message, system_message, *messages[1:]]
    # The system message becomes the first message, so it needs the fields that are read only from there.
    template_fields = {key: value for key, value in first_message.items() if key in TEMPLATE_FIELDS}
    return [system_message | template_fields, *messages]


def with_system_merged_into_user(messages: list[Message]) -> list[Message]:
    """Moves a leading system message's text into the first user message, for a model that has no system role.

    The messages must be those that go to the template or the server: with no "tools" message, and with any
    `TEMPLATE_FIELDS` already read, as those are not kept.
    """
    first_message, *later_messages = messages
    if first_message["role"] != "system":
        return messages
    if later_messages and later_messages[0]["role"] == "user":
        user_message = later_messages[0]
        joined_text = f"{first_message['content']}\n\n{user_message['content']}"
        return [user_message | {"content": joined_text}, *later_messages[1:]]
    return [first_message | {"role": "user"}, *later_messages]


def uses_tools(messages: Sequence[Message]) -> bool:
    """Returns whether the messages offer tools, or call any."""
    return any(message["role"] == "tools" or "tool_calls" in message for message in messages)


def join_text_parts(content: Any, separator: str) -> Any:
    """Joins a message's content into one text, if it is a list of text parts such as {"type": "text", "text": "Hi"}.

    Any other content is returned unchanged.
    """
    if not isinstance(content, list):
        return content
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return separator.join(part["text"] for part in content)
    return content

"""A whole conversation, from a list of messages, from such a list as text, or from a plain string."""

import re
from typing import Any

from raylrl.conversation.tools import has_foreign_nulls, parameters_of, read_schemas, unpadded_arguments
from raylrl.conversation.turns import CALL_KEYS, ROLES, add_message, with_plain_keys
from raylrl.conversation.types import Conversation, Turn
from raylrl.values import as_label, as_text, describe, embedded_value, unpacked

CONVERSATION_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


def read_conversation(given: Any, *, ends_in_answer: bool = False) -> Conversation:
    """A plain string is one user turn. Raises ValueError, saying what is wrong.

    In a conversation that `ends_in_answer`, that last turn may come after a prefill, which it then goes on from.
    """
    if isinstance(given, str):
        given = _embedded_messages(given) or [{"role": "user", "content": given}]
    if not isinstance(given, list | tuple):
        raise ValueError(f"messages is {describe(given)}; expected a list of messages, or a string")

    conversation = Conversation([])
    for number, message in enumerate(given, 1):
        if conversation.prefill is not None and not (ends_in_answer and number == len(given)):
            raise ValueError("a prefill must be the last message, after a prompt")
        _add(conversation, with_plain_keys(message, number), number)
    if conversation.prefill is not None and not conversation.turns:
        raise ValueError("a prefill must be the last message, after a prompt")
    if all(turn.is_empty for turn in conversation.turns) and not conversation.prefill:
        raise ValueError("messages is empty")
    _name_results(conversation.turns)
    _unpad_calls(conversation)
    return conversation


def _add(conversation: Conversation, fields: dict[str, Any], number: int) -> None:
    conversation.template_options |= fields.pop("chat_template_kwargs", {})
    conversation.is_templated |= bool(fields.pop("is_templated", False))
    role = as_label(fields.get("role"))
    if role == "tools":
        if number > 1:
            raise ValueError("the tools must be the first message")
        if "tools" not in fields:
            raise ValueError(f'message {number} has role "tools", and no list of them')
        conversation.tools = read_schemas(fields["tools"])
    elif role == "prefill":
        begun: list[Turn] = []
        add_message(begun, fields | {"role": "assistant"}, number)
        conversation.prefill = begun[0].message()["content"]
    else:
        turns = conversation.turns
        add_message(turns, fields, number)
        # A task may put a row's `system` column before messages that have been given it already.
        if len(turns) == 2 and turns[0].role == "system" and turns[0] == turns[1]:
            turns.pop()


def _unpad_calls(conversation: Conversation) -> None:
    """The tools' schemas show which nulls in the calls were only added by a table."""
    for turn in conversation.turns:
        for call in turn.calls:
            function = call["function"]
            parameters = parameters_of(function["name"], conversation.tools)
            if has_foreign_nulls(function["arguments"], parameters):
                function["arguments"] = unpadded_arguments(function["arguments"], parameters)


def _name_results(turns: list[Turn]) -> None:
    """OpenAI's results have only their call's id, and templates may want the tool's name."""
    names = {}
    for turn in turns:
        for call in turn.calls:
            names[call["id"]] = call["function"]["name"]
        if turn.role == "tool" and (name := names.get(str(turn.fields.get("tool_call_id")))):
            turn.fields.setdefault("name", name)


def has_speakers(value: Any) -> bool:
    """Whether a value is a list of objects that each name a speaker."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and {"role", "from"} & set(map(as_label, item)) for item in value)


def messages_in(value: Any) -> list[Any] | None:
    """The messages that a value holds: one, a list of them, or such a list as text. None if it holds anything else."""
    listed = [value] if isinstance(value, dict) else unpacked(value)
    if not has_speakers(listed) or not any(role_of(message) for message in listed):
        return None
    for message in listed:
        if {"content", "value", *CALL_KEYS}.isdisjoint(map(as_label, message)):
            return None
    return list(listed)


def system_text(given: Any) -> str:
    """The text of a `system` column, which may also hold a message or a list of parts."""
    if not isinstance(given, list | dict):
        return as_text(given)
    messages = messages_in(given) or [{"role": "system", "content": given}]
    return "\n\n".join(message["content"] for message in read_conversation(messages).messages())


def role_of(message: dict[str, Any]) -> str | None:
    """The role of a message that has not been parsed. None if its speaker is unknown."""
    fields = with_plain_keys(message, 0)
    return ROLES.get(as_label(fields.get("role")))


def _embedded_messages(text: str) -> Any:
    value = embedded_value(text)
    if value is None and CONVERSATION_AS_TEXT.match(text):
        raise ValueError(f"messages is {describe(text)}, which begins as a conversation, and is cut short or broken")
    return value if has_speakers(value) else None

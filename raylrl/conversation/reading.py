"""Parses a whole conversation from a list of messages, from such a list written as text, or from a plain string.

Beside the usual roles, a list may have two of raylrl's own. A first message with the role "tools" lists the tools on
offer. A last message with the role "prefill" holds the text with which the next reply is made to begin.

A message is "unparsed" while it is still a dictionary as the data file holds it. Roles and keys are compared through
`as_label`, which strips them and puts them in lower case. `describe` shows a value briefly, for an error message.
"""

import re
from typing import Any

from raylrl.conversation.tools import (
    has_nulls_for_unknown_parameters,
    parameter_schema_of,
    read_tool_schemas,
    unpadded_arguments,
)
from raylrl.conversation.turns import ROLE_BY_SPELLING, TOOL_CALL_KEYS, add_message, normalized_fields
from raylrl.conversation.types import Conversation, Turn
from raylrl.values import as_label, as_text, describe, embedded_value, parse_if_serialized

# This matches a text that begins as a list of messages does, such as [{"role":
START_OF_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
# ShareGPT writes "from" for "role", and "value" for "content".
SPEAKER_KEYS = {"role", "from"}
CONTENT_KEYS = {"content", "value"}
MISPLACED_PREFILL_ERROR = "a prefill must be the last message, after a prompt"


def read_conversation(messages: Any, *, ends_in_answer: bool = False) -> Conversation:
    """Returns the conversation that `messages` holds, or raises a ValueError that says what is wrong with it.

    A plain string is one user turn. A prefill must normally be the last message. With `ends_in_answer`, one more
    message may follow the prefill: the answer that continues it.
    """
    if isinstance(messages, str):
        messages = _parse_messages_from_text(messages) or [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple):
        raise ValueError(f"messages is {describe(messages)}; expected a list of messages, or a string")

    conversation = Conversation(turns=[])
    for message_number, message in enumerate(messages, start=1):
        is_final_answer = ends_in_answer and message_number == len(messages)
        if conversation.prefill is not None and not is_final_answer:
            raise ValueError(MISPLACED_PREFILL_ERROR)
        _add_to_conversation(conversation, normalized_fields(message, message_number), message_number)

    if conversation.prefill is not None and not conversation.turns:
        raise ValueError(MISPLACED_PREFILL_ERROR)
    if all(turn.is_empty for turn in conversation.turns) and not conversation.prefill:
        raise ValueError("messages is empty")
    _add_tool_names_to_results(conversation.turns)
    _remove_padding_from_calls(conversation)
    return conversation


def _add_to_conversation(conversation: Conversation, fields: dict[str, Any], message_number: int) -> None:
    """Adds one message to the conversation, as its tools, as its prefill or as turns. This modifies `fields`.

    `fields` is the message without its nulls, and with ShareGPT's keys renamed. One message gives several turns if its
    content has tool results among its parts.
    """
    conversation.template_options |= fields.pop("chat_template_kwargs", {})
    if fields.pop("is_templated", False):  # The text has been through a chat template already.
        conversation.is_templated = True

    role = as_label(fields.get("role"))
    if role == "tools":
        if message_number > 1:
            raise ValueError("the tools must be the first message")
        if "tools" not in fields:
            raise ValueError(f'message {message_number} has role "tools", and no list of them')
        conversation.tools = read_tool_schemas(fields["tools"])
    elif role == "prefill":
        # A prefill's content may have any form that an assistant's may, so it is read as an assistant's.
        prefill_turns: list[Turn] = []
        add_message(prefill_turns, fields | {"role": "assistant"}, message_number)
        conversation.prefill = prefill_turns[0].message()["content"]
    else:
        turns = conversation.turns
        add_message(turns, fields, message_number)
        # Drop a repeated system message. It arises when a task puts a data row's `system` column before messages that
        # already begin with the same text.
        if len(turns) == 2 and turns[0].role == "system" and turns[0] == turns[1]:
            turns.pop()


def _remove_padding_from_calls(conversation: Conversation) -> None:
    """Removes the null arguments that tool calls gained by being stored in Arrow or Parquet.

    Those formats give every call in a column the arguments of all the others, as nulls. A call is taken to be padded in
    this way if it has a null for a parameter that its tool's schema lacks.
    """
    for turn in conversation.turns:
        for call in turn.calls:
            function = call["function"]
            parameters = parameter_schema_of(function["name"], conversation.tools)
            if has_nulls_for_unknown_parameters(function["arguments"], parameters):
                function["arguments"] = unpadded_arguments(function["arguments"], parameters)


def _add_tool_names_to_results(turns: list[Turn]) -> None:
    """Adds the tool's `name` to each tool result, as chat templates may need it and OpenAI gives only the call's id."""
    tool_name_by_call_id = {}
    for turn in turns:
        for call in turn.calls:
            tool_name_by_call_id[call["id"]] = call["function"]["name"]
        if turn.role == "tool":
            tool_name = tool_name_by_call_id.get(str(turn.fields.get("tool_call_id")))
            if tool_name:
                turn.fields.setdefault("name", tool_name)


def looks_like_messages(value: Any) -> bool:
    """Returns whether `value` is a list of one or more objects, each of which has a key that names a speaker."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(element, dict) and _has_any_key(element, SPEAKER_KEYS) for element in value)


def messages_in(value: Any) -> list[Any] | None:
    """Returns the unparsed messages that `value` holds, or None if it holds anything else.

    The value may be one message, a list of messages, or such a list written as text.
    """
    messages = [value] if isinstance(value, dict) else parse_if_serialized(value)
    if not looks_like_messages(messages) or not any(standard_role_of(message) for message in messages):
        return None
    content_or_call_keys = CONTENT_KEYS.union(TOOL_CALL_KEYS)
    for message in messages:
        if not _has_any_key(message, content_or_call_keys):
            return None
    return list(messages)


def system_prompt_in(value: Any) -> str:
    """Returns the system prompt in a data row's `system` column, which holds text, messages or content parts."""
    if not isinstance(value, list | dict):
        return as_text(value)
    messages = messages_in(value) or [{"role": "system", "content": value}]
    return "\n\n".join(message["content"] for message in read_conversation(messages).messages())


def standard_role_of(message: dict[str, Any]) -> str | None:
    """Returns the standard role of an unparsed message, such as "user" for "human". Returns None for an unknown one."""
    fields = normalized_fields(message, message_number=0)  # The number is only for errors, and none can arise here.
    return ROLE_BY_SPELLING.get(as_label(fields.get("role")))


def _has_any_key(message: dict[Any, Any], keys: set[str]) -> bool:
    """Returns whether the message has one of the keys, whatever its letter case and stray spaces."""
    return any(as_label(key) in keys for key in message)


def _parse_messages_from_text(text: str) -> Any:
    """Returns the list of messages that `text` holds as JSON or as a Python repr, or None if it is ordinary text."""
    value = embedded_value(text)  # This is the list or dictionary that the text parses as, or None.
    if value is None and START_OF_MESSAGE_LIST.match(text):
        raise ValueError(f"messages is {describe(text)}, which begins as a conversation, and is cut short or broken")
    return value if looks_like_messages(value) else None

"""Conversations, in the layouts that people save them in."""

import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
ROLES |= {"tool": "tool", "developer": "system", "prefill": "prefill", "tools": "tools"}


def as_messages(conversation: Any) -> list[Message]:
    """A list of {role, content}. A plain string is one user turn. Raises ValueError, saying what is wrong."""
    if isinstance(conversation, str):
        conversation = _embedded_list(conversation) or [{"role": "user", "content": conversation}]
    if not isinstance(conversation, list | tuple):
        raise ValueError(f"messages is {describe(conversation)}; expected a list of messages, or a string")
    messages = [as_message(message, number) for number, message in enumerate(conversation, 1)]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("messages is empty")
    if any(message["role"] == "prefill" for message in messages[:-1]) or messages[0]["role"] == "prefill":
        raise ValueError("a prefill must be the last message, after a prompt")
    if any(message["role"] == "tools" for message in messages[1:]):
        raise ValueError("the tools must be the first message")
    names = {call["id"]: call["function"]["name"] for it in messages for call in it.get("tool_calls", [])}
    for result in (it for it in messages if it.get("tool_call_id") in names):
        result.setdefault(
            "name", names[result["tool_call_id"]]
        )  # OpenAI's results have none, and templates may want it.
    return messages


def as_turns(messages: Sequence[Message] | str) -> list[Message]:
    """What a task's code passes as a prompt. Here a string is always one user turn."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else as_messages(messages)


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """The turns, and the text with which the reply is made to begin."""
    return (messages[:-1], messages[-1]["content"]) if messages[-1]["role"] == "prefill" else (messages, "")


def tool_call(name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
    """An entry of a message's `tool_calls`, as chat templates take it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(it["role"] == "tools" or "tool_calls" in it for it in messages)


def describe(value: Any) -> str:
    """A value as it would stand in the file, cut short for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _embedded_list(text: str) -> list[Any] | None:
    """Tables often hold a conversation as JSON in a cell."""
    try:
        value = json.loads(text) if text.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return value if value and all(isinstance(it, dict) and ("role" in it or "from" in it) for it in value) else None


def as_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"message {number} is {describe(message)}; expected an object with role and content")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    known_role = ROLES.get(str(role).strip().lower())
    if known_role is None:
        raise ValueError(f'message {number} has role {describe(role)}; expected "system", "user" or "assistant"')
    if isinstance(content, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in content):
        content = "".join(part["text"] for part in content)
    calls = message.get("tool_calls") if known_role == "assistant" else None
    content = "" if content is None and calls else content
    if not isinstance(content, str):
        raise ValueError(f"message {number} has content {describe(content)}; expected text")
    kept = {"tool": ("name", "tool_call_id"), "tools": ("tools",)}.get(known_role, ())
    further = {key: message[key] for key in kept if isinstance(message.get(key), list if key == "tools" else str)}
    if known_role == "tools" and "tools" not in further:
        raise ValueError(f'message {number} has role "tools", and no list of them')
    if calls:
        further["tool_calls"] = [_as_call(it, number) for it in (calls if isinstance(calls, list) else [calls])]
    return {"role": known_role, "content": content} | further


def _as_call(call: Any, number: int) -> dict[str, Any]:
    try:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return tool_call(str(function["name"]), dict(arguments.items()), str(call.get("id") or f"call{number:05}"))
    except (AttributeError, KeyError, ValueError, RecursionError):
        raise ValueError(
            f"message {number} has the tool call {describe(call)}; expected a name and arguments"
        ) from None

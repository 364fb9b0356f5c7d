"""Conversations, in the layouts that people save them in."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
ROLES |= {"tool": "tool", "developer": "system", "prefill": "prefill", "tools": "tools"}
ROLES |= {"model": "assistant", "chatgpt": "assistant", "observation": "tool"}
LIST_ITEM = re.compile(r"""('(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?|\})(\s+(?=['"{]))?""")
CONVERSATION_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
FOLDED_DIALOGUE = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# On a prompt's first message: options for the chat template, and whether the text has been through one already.
FOR_THE_TEMPLATE = ("chat_template_kwargs", "is_templated")


def as_messages(conversation: Any, *, reasoning: bool = False) -> list[Message]:
    """A list of {role, content}. A plain string is one user turn. Raises ValueError, saying what is wrong.

    `reasoning` keeps the assistant's `reasoning_content`, for turns that are to be taught.
    """
    if isinstance(conversation, str):
        conversation = _embedded_turns(conversation) or [{"role": "user", "content": conversation}]
    if not isinstance(conversation, list | tuple):
        raise ValueError(f"messages is {describe(conversation)}; expected a list of messages, or a string")
    if _is_plain(conversation):
        return [{"role": it["role"], "content": it["content"]} for it in conversation]
    messages = [as_message(message, number, reasoning=reasoning) for number, message in enumerate(conversation, 1)]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("messages is empty")
    if any(message["role"] == "prefill" for message in messages[:-1]) or messages[0]["role"] == "prefill":
        raise ValueError("a prefill must be the last message, after a prompt")
    if any(message["role"] == "tools" for message in messages[1:]):
        raise ValueError("the tools must be the first message")
    names = {call["id"]: call["function"]["name"] for it in messages for call in it.get("tool_calls", [])}
    for result in (it for it in messages if it.get("tool_call_id") in names):
        result.setdefault("name", names[result["tool_call_id"]])  # OpenAI's have none, and templates may want it.
    return messages


def _is_plain(conversation: Sequence[Any]) -> bool:
    """Whether it is valid as it stands, and has only roles and texts. Nearly all are, and this is quick to see."""
    for message in conversation:
        if type(message) is not dict or len(message) != 2 or type(message.get("content")) is not str:
            return False
        if type(role := message.get("role")) is not str or role not in ("user", "assistant", "system"):
            return False
    return bool(conversation and conversation[0]["content"].strip())


def as_turns(messages: Sequence[Message] | str) -> list[Message]:
    """What a task's code passes as a prompt. Here a string is always one user turn."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else as_messages(messages)


def unfolded(prompt: list[Message]) -> list[Message]:
    """The turns of a whole dialogue that stands in one, as in hh-rlhf, without its last answer. Any other as it is."""
    if len(prompt) > 1 or not FOLDED_DIALOGUE.match(prompt[0]["content"]):
        return prompt
    _, *pieces = SPEAKER.split(prompt[0]["content"])
    turns = [
        {"role": ROLES[who.lower()], "content": it.strip()} for who, it in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    while turns[-1]["role"] == "assistant":
        turns.pop()
    return turns


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """The turns, and the text with which the reply is made to begin."""
    return (messages[:-1], messages[-1]["content"]) if messages[-1]["role"] == "prefill" else (messages, "")


def with_system(messages: list[Message], text: str | None) -> list[Message]:
    """With `text` as the system message, unless the prompt has one, or has been through a template."""
    if not text or any(it["role"] == "system" or it.get("is_templated") for it in messages):
        return messages
    if messages[0]["role"] == "tools":
        return [messages[0], {"role": "system", "content": text}, *messages[1:]]
    options = {key: it for key, it in messages[0].items() if key in FOR_THE_TEMPLATE}
    return [{"role": "system", "content": text} | options, *messages]


def without_system(messages: list[Message]) -> list[Message]:
    """For a model that has no system role."""
    if messages[0]["role"] != "system":
        return messages
    if messages[1:] and messages[1]["role"] == "user":
        return [{"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}, *messages[2:]]
    return [messages[0] | {"role": "user"}, *messages[1:]]


def tool_call(name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
    """An entry of a message's `tool_calls`, as chat templates take it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(it["role"] == "tools" or "tool_calls" in it for it in messages)


def describe(value: Any, limit: int = 60) -> str:
    """A value as it would stand in the file, cut short for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def embedded_value(text: str) -> list[Any] | dict[str, Any] | None:
    """The list or object in a table's cell: as JSON, or as pandas writes one, which is Python's or NumPy's form."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    try:
        try:
            return json.loads(text, strict=False)  # A cell may have line breaks as they were typed.
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(_with_commas(text))
            return json.loads(json.dumps(value)) if isinstance(value, list | dict) else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _with_commas(text: str) -> str:
    """NumPy writes none between a list's items, and Python would join its strings into one."""
    return LIST_ITEM.sub(lambda it: it[1] + "," * bool(it[2]), text)


def _embedded_turns(text: str) -> list[Any] | None:
    value = embedded_value(text)
    if value is None and CONVERSATION_AS_TEXT.match(text):
        raise ValueError(f"messages is {describe(text)}, which begins as a conversation, and is cut short or broken")
    keys = [{key.strip().lower() for key in it} if isinstance(it, dict) else set() for it in value or ()]
    return value if isinstance(value, list) and keys and all(it & {"role", "from"} for it in keys) else None


def as_label(value: object) -> str:
    """Whatever its letter case and stray spaces, or the full-width letters of an East Asian keyboard."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def joined_parts(content: Any, between: str) -> Any:
    """A list of text parts as one text. Any other content as it is."""
    if isinstance(content, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in content):
        return between.join(part["text"] for part in content)
    return content


def as_message(message: Any, number: int, *, reasoning: bool = False) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"message {number} is {describe(message)}; expected an object with role and content")
    if "role" not in message or "content" not in message:
        message = {str(key).strip().lower(): it for key, it in message.items()}
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    known_role = ROLES.get(as_label(role))
    if known_role is None:
        expected = 'expected "system", "user" or "assistant", or one that data.roles names'
        raise ValueError(f"message {number} has role {describe(role)}; {expected}")
    content = joined_parts(content, "")
    calls = message.get("tool_calls") if known_role == "assistant" else None
    content = "" if content is None and calls else content
    if not isinstance(content, str):
        raise ValueError(f"message {number} has content {describe(content)}; expected text")
    kept = {"tool": ("name", "tool_call_id"), "tools": ("tools",), "assistant": ("reasoning_content",) * reasoning}
    further = {
        key: message[key]
        for key in kept.get(known_role, ())
        if isinstance(message.get(key), list if key == "tools" else str)
    }
    further |= {key: message[key] for key in FOR_THE_TEMPLATE if message.get(key)}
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

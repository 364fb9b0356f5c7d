"""A model's chat template: messages go in, and text comes out.

Templates differ in what they take, and most pass over what they do not know. So each is tried once on a few marked
messages, and a conversation is then put in a form of which that template loses nothing.
"""

import json
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from raylrl.conversation.turns import REASONING_KEYS
from raylrl.conversation.types import Message, tool_call
from raylrl.messages import without_system

MARK = "\ufdd2"  # A Unicode non-character, which is reserved for a program's own use.
PROBE_NAME = "probe_tool"
PROBE_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": PROBE_NAME, "description": "Any.", "parameters": PROBE_PARAMETERS}}
]
ASKED: Message = {"role": "user", "content": "Call it."}
PROBE_OFFER: list[Message] = [{"role": "tools", "content": "", "tools": PROBE_TOOLS}, ASKED]
PROBE_ARGUMENTS = {"word": "yes"}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [tool_call(PROBE_NAME, PROBE_ARGUMENTS, "probe0000")],
}


class ChatTemplate:
    def __init__(self, name: str, tokenizer: Any, options: dict[str, Any], *, is_raw: bool) -> None:
        """A raw template only joins the messages' texts."""
        self.name, self.is_raw = name, is_raw
        self._tokenizer, self._options = tokenizer, options

    def render(self, messages: list[Message], cue: bool = True) -> str:
        """`cue` adds the text that asks for a reply. Raises ValueError if the template cannot show the messages."""
        options = self._options | messages[0].get("chat_template_kwargs", {})
        if self._must_spell_out(messages):
            messages = spelled_out(messages)
        if self.is_raw:
            return "\n\n".join(message["content"] for message in messages)
        if messages[0]["role"] == "tools":
            options["tools"] = messages[0]["tools"]
            messages = messages[1:]
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = without_system(messages)
        self._check_later_system(messages, options)
        return self._apply(messages, cue, options)

    def _must_spell_out(self, messages: list[Message]) -> bool:
        """Whether the messages have tools, calls or results, and the template knows of none."""
        has_calls = any("tool_calls" in message for message in messages)
        if messages[0]["role"] != "tools":
            has_results = any(message["role"] == "tool" for message in messages)
            return (has_calls or (has_results and not self._shows_tools)) and not self._shows_calls
        if has_calls and self._shows_tools and not self._shows_calls:
            raise ValueError(f"the chat template of {self.name} lists tools, and leaves out a turn's tool_calls")
        return not self._shows_tools

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether the template has a place for a turn's `reasoning_content`. Some have one only before a call."""
        turns = PROBE_CALL, {"role": "assistant", "content": "a"}
        return any(MARK in self._tried([ASKED, turn | {"reasoning_content": MARK}], cue=False) for turn in turns)

    @cached_property
    def _shows_system(self) -> bool:
        return MARK in self._tried([{"role": "system", "content": MARK}, ASKED])

    @cached_property
    def _shows_tools(self) -> bool:
        return PROBE_NAME in self._tried([ASKED], tools=PROBE_TOOLS)

    @cached_property
    def _shows_calls(self) -> bool:
        call = PROBE_CALL | {"tool_calls": [tool_call(PROBE_NAME, {"word": MARK}, "probe0000")]}
        return MARK in self._tried([ASKED, call], cue=False, tools=PROBE_TOOLS)

    @cached_property
    def _wants_parts(self) -> bool:
        """The templates of some vision models show a message only if its content is a list of parts."""

        def shows(content: Any) -> bool:
            try:
                return MARK in self._call([{"role": "user", "content": content}], True, self._options)
            except ValueError:
                return False

        return not shows(MARK) and shows([{"type": "text", "text": MARK}])

    def _tried(self, messages: list[Message], cue: bool = True, **options: Any) -> str:
        """The text of a probe, or nothing if the template refuses it."""
        try:
            return "" if self.is_raw else self._apply(messages, cue, self._options | options)
        except ValueError:
            return ""

    def _check_later_system(self, messages: list[Message], options: dict[str, Any]) -> None:
        """Many templates read only a first system message, and pass over any other."""
        for place, message in enumerate(messages):
            if place and message["role"] == "system" and message["content"].strip():
                marked = [*messages[:place], message | {"content": MARK * 2}, *messages[place + 1 :]]
                if MARK * 2 not in self._apply(marked, True, options):
                    raise ValueError(f"the chat template of {self.name} leaves out a system message that is not first")

    def _apply(self, messages: list[Message], cue: bool, options: dict[str, Any]) -> str:
        given = []
        for message in _with_linked_results(messages):
            if reasoning := message.get("reasoning_content"):  # Each family reads it under a name of its own.
                message = message | dict.fromkeys(REASONING_KEYS, reasoning)
            if self._wants_parts:
                message = message | {"content": [{"type": "text", "text": message["content"]}]}
            given.append(message)
        return self._call(given, cue, options)

    def _call(self, messages: list[Message], cue: bool, options: dict[str, Any]) -> str:
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue, **options)
        except (
            TemplateError,
            TypeError,
        ) as error:  # A template that meets a type it does not expect raises the second.
            raise ValueError(f"the chat template of {self.name} refuses the messages: {error}") from None
        return str(text)


def _with_linked_results(messages: list[Message]) -> list[Message]:
    """Templates find a result's tool by its call's id or by its `name`. Data that has neither means their order."""
    linked: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            if len({call["id"] for call in calls}) < len(calls):  # Nine letters and digits suit every template.
                calls = [call | {"id": f"c{len(linked):05}{place:03}"} for place, call in enumerate(calls)]
                message = message | {"tool_calls": calls}
            unanswered = list(calls)
        elif message["role"] == "tool" and unanswered:
            call = _answered_by(message, unanswered)
            unanswered.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        linked.append(message)
    return linked


def _answered_by(result: Message, calls: list[dict[str, Any]]) -> dict[str, Any]:
    with_its_id = [call for call in calls if call["id"] == result.get("tool_call_id")]
    with_its_name = [call for call in calls if call["function"]["name"] == result.get("name")]
    return (with_its_id or with_its_name or calls)[0]


def spelled_out(messages: list[Message]) -> list[Message]:
    """For a chat template that knows no tools: they, their calls and their results become plain text."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            turns.append({"role": "user", "content": "\n".join(results)})
        elif role != "tools":
            for message in run:
                others = {key: value for key, value in message.items() if key != "tool_calls"}
                turns.append(others | {"content": with_calls(message)})
    if messages[0]["role"] == "tools":
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in messages[0]["tools"])
        how = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
        turns[0]["content"] = f"You have these tools:\n{listed}\n{how}\n\n{turns[0]['content']}"
    return turns


def with_calls(message: Message) -> str:
    """A message's text, and then its calls as `spelled_out` writes them."""
    text = str(message["content"])
    for call in message.get("tool_calls", []):
        text += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
    return text

"""Renders messages as text with a model's chat template.

Templates differ in what they accept, and most silently ignore what they do not know. So each template is *probed* once:
it renders a few short messages that contain a marker, and the marker's presence in the output shows that the template
uses that field. A conversation is then rewritten so that the template drops no part of it.

Two kinds of message are raylrl's own. A first message with the role "tools" lists the tools on offer, and a first
message's `chat_template_kwargs` holds options for the template.
"""

import json
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from raylrl.conversation.turns import REASONING_KEYS
from raylrl.conversation.types import Message, tool_call
from raylrl.messages import with_system_merged_into_user

MARKER_CHARACTER = "\ufdd2"  # This is a Unicode non-character, so no template writes it of its own accord.

# The conversation that probes use: one tool is offered, the user asks for a call, and the assistant makes it.
PROBE_TOOL_NAME = "probe_tool"
PROBE_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": PROBE_TOOL_NAME, "description": "Any.", "parameters": PROBE_PARAMETERS}}
]
PROBE_QUESTION: Message = {"role": "user", "content": "Call it."}
PROBE_PROMPT: list[Message] = [{"role": "tools", "content": "", "tools": PROBE_TOOLS}, PROBE_QUESTION]
PROBE_ARGUMENTS = {"word": "yes"}
PROBE_CALL_ID = "probe0000"
PROBE_CALL_TURN: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [tool_call(PROBE_TOOL_NAME, PROBE_ARGUMENTS, PROBE_CALL_ID)],
}


class ChatTemplate:
    """One model's chat template, with what probing has shown about it."""

    def __init__(self, name: str, tokenizer: Any, options: dict[str, Any], *, is_raw: bool) -> None:
        """`name` names the model in errors, and `options` are passed to the template on every render.

        With `is_raw`, the tokenizer's template is not used, and the messages' texts are only joined.
        """
        self.name = name
        self.is_raw = is_raw
        self._tokenizer = tokenizer
        self._options = options

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """Returns the messages as text. Raises ValueError if the template cannot show them.

        The generation prompt is the text that asks for the assistant's next turn.
        """
        options = self._options | messages[0].get("chat_template_kwargs", {})
        if self._needs_tools_as_text(messages):
            messages = with_tool_turns_as_text(messages)
        if self.is_raw:
            return "\n\n".join(message["content"] for message in messages)
        if messages[0]["role"] == "tools":
            options["tools"] = messages[0]["tools"]
            messages = messages[1:]
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = with_system_merged_into_user(messages)
        self._check_later_system_messages(messages, options)
        return self._adapt_and_apply(messages, add_generation_prompt, options)

    def _needs_tools_as_text(self, messages: list[Message]) -> bool:
        """Returns whether the messages have tools, calls or results that the template would leave out."""
        has_calls = any("tool_calls" in message for message in messages)
        offers_tools = messages[0]["role"] == "tools"
        if offers_tools:
            if has_calls and self._shows_tools and not self._shows_calls:
                raise ValueError(f"the chat template of {self.name} lists tools, and leaves out a turn's tool_calls")
            return not self._shows_tools
        if has_calls:
            return not self._shows_calls
        has_results = any(message["role"] == "tool" for message in messages)
        return has_results and not self._shows_tools and not self._shows_calls

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether the template shows a turn's `reasoning_content`. Some templates do so only before a tool call."""
        plain_answer: Message = {"role": "assistant", "content": "a"}
        for turn in (PROBE_CALL_TURN, plain_answer):
            marked_turn = turn | {"reasoning_content": MARKER_CHARACTER}
            if MARKER_CHARACTER in self._probe([PROBE_QUESTION, marked_turn], add_generation_prompt=False):
                return True
        return False

    @cached_property
    def _shows_system(self) -> bool:
        return MARKER_CHARACTER in self._probe([{"role": "system", "content": MARKER_CHARACTER}, PROBE_QUESTION])

    @cached_property
    def _shows_tools(self) -> bool:
        return PROBE_TOOL_NAME in self._probe([PROBE_QUESTION], tools=PROBE_TOOLS)

    @cached_property
    def _shows_calls(self) -> bool:
        marked_call = tool_call(PROBE_TOOL_NAME, {"word": MARKER_CHARACTER}, PROBE_CALL_ID)
        marked_turn = PROBE_CALL_TURN | {"tool_calls": [marked_call]}
        return MARKER_CHARACTER in self._probe(
            [PROBE_QUESTION, marked_turn], add_generation_prompt=False, tools=PROBE_TOOLS
        )

    @cached_property
    def _needs_content_as_parts(self) -> bool:
        """Whether a message's content must be a list of parts, as in the templates of some vision models."""

        def shows_marker(content: Any) -> bool:
            messages = [{"role": "user", "content": content}]
            try:
                return MARKER_CHARACTER in self._apply(messages, add_generation_prompt=True, options=self._options)
            except ValueError:
                return False

        return not shows_marker(MARKER_CHARACTER) and shows_marker([{"type": "text", "text": MARKER_CHARACTER}])

    def _probe(self, messages: list[Message], add_generation_prompt: bool = True, **options: Any) -> str:
        """Returns the text of a probe's messages. It is empty if the template is raw or refuses them."""
        if self.is_raw:
            return ""
        try:
            return self._adapt_and_apply(messages, add_generation_prompt, self._options | options)
        except ValueError:
            return ""

    def _check_later_system_messages(self, messages: list[Message], options: dict[str, Any]) -> None:
        """Raises ValueError if the template ignores a system message that is not the first message, as many do."""
        for index, message in enumerate(messages):
            if index == 0 or message["role"] != "system" or not message["content"].strip():
                continue
            # A single marker may be in the messages already, as callers mark a turn with one.
            double_marker = MARKER_CHARACTER * 2
            marked_messages = list(messages)
            marked_messages[index] = message | {"content": double_marker}
            text = self._adapt_and_apply(marked_messages, add_generation_prompt=True, options=options)
            if double_marker not in text:
                raise ValueError(f"the chat template of {self.name} leaves out a system message that is not first")

    def _adapt_and_apply(self, messages: list[Message], add_generation_prompt: bool, options: dict[str, Any]) -> str:
        """Gives the messages' fields the names and forms that the template reads, and returns their text."""
        adapted_messages = []
        for message in _with_results_linked_to_calls(messages):
            reasoning = message.get("reasoning_content")
            if reasoning:  # Each model family reads the reasoning under a key of its own.
                message = message | dict.fromkeys(REASONING_KEYS, reasoning)
            if self._needs_content_as_parts:
                message = message | {"content": [{"type": "text", "text": message["content"]}]}
            adapted_messages.append(message)
        return self._apply(adapted_messages, add_generation_prompt, options)

    def _apply(self, messages: list[Message], add_generation_prompt: bool, options: dict[str, Any]) -> str:
        """Runs the template on the messages as they are. Raises ValueError if it refuses them."""
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError) as error:  # A template raises TypeError on a value of an unexpected type.
            raise ValueError(f"the chat template of {self.name} refuses the messages: {error}") from None
        return str(text)


def _with_results_linked_to_calls(messages: list[Message]) -> list[Message]:
    """Returns the messages with a `name` and a `tool_call_id` in each tool result that answers a call.

    Templates find a result's call by one of those two fields. Results that have neither answer the calls in order.
    """
    linked_messages: list[Message] = []
    unanswered_calls: list[dict[str, Any]] = []
    for message_index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if calls:
            distinct_ids = {call["id"] for call in calls}
            if len(distinct_ids) < len(calls):
                calls = _with_distinct_ids(calls, message_index)
                message = message | {"tool_calls": calls}
            unanswered_calls = list(calls)
        elif message["role"] == "tool" and unanswered_calls:
            call = _call_answered_by(message, unanswered_calls)
            unanswered_calls.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
            message["tool_call_id"] = call["id"]  # The result's own id may be one that no call has here.
        linked_messages.append(message)
    return linked_messages


def _with_distinct_ids(calls: list[dict[str, Any]], message_index: int) -> list[dict[str, Any]]:
    """Returns the calls with new ids. Each id has nine letters and digits, which Mistral's models require."""
    return [call | {"id": f"c{message_index:05}{call_index:03}"} for call_index, call in enumerate(calls)]


def _call_answered_by(result: Message, calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the call with the result's id, or else the first call to the result's tool, or else the first call."""
    for call in calls:
        if call["id"] == result.get("tool_call_id"):
            return call
    for call in calls:
        if call["function"]["name"] == result.get("name"):
            return call
    return calls[0]


def with_tool_turns_as_text(messages: list[Message]) -> list[Message]:
    """Returns the messages with their tools, calls and results as plain text, for a template that knows no tools."""
    turns: list[Message] = []
    for role, consecutive_messages in groupby(messages, lambda message: message["role"]):
        if role == "tools":
            continue
        if role == "tool":
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in consecutive_messages]
            turns.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in consecutive_messages:
            other_fields = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(other_fields | {"content": content_and_tool_calls_as_text(message)})

    if messages[0]["role"] == "tools":
        tool_list = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in messages[0]["tools"])
        instruction = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
        turns[0]["content"] = f"You have these tools:\n{tool_list}\n{instruction}\n\n{turns[0]['content']}"
    return turns


def content_and_tool_calls_as_text(message: Message) -> str:
    """Returns a message's text, followed by each of its tool calls as JSON between <tool_call> tags."""
    text = str(message["content"])
    for call in message.get("tool_calls", []):
        text += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
    return text

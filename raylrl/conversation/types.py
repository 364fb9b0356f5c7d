"""A parsed conversation. Tasks and chat templates see it as `messages()`, which is a list of plain dictionaries."""

from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]
Schema = dict[str, Any]  # A tool as OpenAI describes one: {"type": "function", "function": {"name": ...}}.


@dataclass(frozen=True)
class Attachment:
    """A part of a turn that is no text, such as a picture."""

    kind: str
    source: Any
    """As the file has it: a path, a URL, bytes, or None if a column beside the conversation holds it."""


@dataclass
class Turn:
    role: str
    """One of "system", "user", "assistant" and "tool"."""
    parts: list[str | Attachment] = field(default_factory=list)
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each is as `tool_call` makes it."""
    weight: float | None = None
    """How much the row wants this turn to be taught, if it says so. A turn of weight 0 is only context."""
    fields: dict[str, Any] = field(default_factory=dict)
    """All else that the message had, such as `name` or `tool_call_id`. A chat template may read any of it."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_empty(self) -> bool:
        has_attachments = any(isinstance(part, Attachment) for part in self.parts)
        return not (self.text.strip() or self.reasoning or self.calls or has_attachments)

    def message(self) -> Message:
        """Raises ValueError if the turn has more than text, as no model here can be given that."""
        for part in self.parts:
            if isinstance(part, Attachment):
                raise ValueError(
                    f'a message has a part of type "{part.kind}"; expected text, as nothing else is supported'
                )
        message: Message = {"role": self.role, "content": self.text, **self.fields}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        if self.weight is not None:
            message["weight"] = self.weight
        return message


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[Schema] = field(default_factory=list)
    prefill: str | None = None
    """The text with which the next reply is made to begin."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the chat template, such as `enable_thinking`."""
    is_templated: bool = False
    """Whether its one turn is a text that has been through the chat template already."""

    def without_last_turn(self) -> "Conversation":
        return replace(self, turns=self.turns[:-1])

    def messages(self) -> list[Message]:
        """The tools are a first message, and the prefill is a last one. The first message also has the options."""
        messages = [turn.message() for turn in self.turns]
        if self.is_templated:
            messages[0]["is_templated"] = True
        if self.tools:
            messages.insert(0, {"role": "tools", "content": "", "tools": self.tools})
        if self.prefill is not None:
            messages.append({"role": "prefill", "content": self.prefill})
        if self.template_options:
            messages[0]["chat_template_kwargs"] = self.template_options
        return messages


def tool_call(name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
    """An entry of a message's `tool_calls`, as chat templates take it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

"""The types of a parsed conversation.

Tasks and chat templates do not see these types. They get `Conversation.messages()`, a list of plain dictionaries.
"""

from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]
# A schema describes a tool in OpenAI's layout, {"type": "function", "function": {"name": ...}}, or a tool's parameters.
Schema = dict[str, Any]


@dataclass(frozen=True)
class Attachment:
    """A part of a turn that is not text, such as a picture."""

    kind: str
    """The data file's word for what is attached, such as "image" or "audio"."""
    source: Any
    """The path, URL or bytes that the data file gives, or None if another column of the row holds the attachment."""


@dataclass
class Turn:
    """What one speaker says before another speaks."""

    role: str
    """The speaker, which is "system", "user", "assistant" or "tool"."""
    parts: list[str | Attachment] = field(default_factory=list)
    """The turn's content, in order: pieces of text, and any attachments."""
    reasoning: str = ""
    """The assistant's chain of thought, without think tags."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """The turn's tool calls, each in the layout that `tool_call` returns."""
    weight: float | None = None
    """The turn's weight in supervised training, if the data gives one. A turn of weight 0 gets no loss."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The message's other fields, such as `name` or `tool_call_id`. A chat template may read any of them."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_empty(self) -> bool:
        has_attachments = any(isinstance(part, Attachment) for part in self.parts)
        return not (self.text.strip() or self.reasoning or self.calls or has_attachments)

    def message(self) -> Message:
        """Returns the turn as a plain dictionary. Raises ValueError for an attachment, as models get only text."""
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
    """A list of turns, with all else that decides how a chat template renders them."""

    turns: list[Turn]
    tools: list[Schema] = field(default_factory=list)
    prefill: str | None = None
    """The text with which the next reply is made to begin."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the chat template, such as `enable_thinking`."""
    is_templated: bool = False
    """Whether the only turn is a text that has been through the chat template already."""

    def without_last_turn(self) -> "Conversation":
        return replace(self, turns=self.turns[:-1])

    def messages(self) -> list[Message]:
        """Returns the conversation as a list of plain dictionaries.

        Any tools become a first message with the role "tools", and any prefill a last one with the role "prefill".
        The first message also carries the template's options.
        """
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
    """Returns an entry for a message's `tool_calls`, in the layout that chat templates take."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

"""How a model's tool calls are read, by transformers' response parser."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any

from raylrl.errors import UsageError, first_line
from raylrl.models.call_formats import FORMATS, casting_schemas, python_calls
from raylrl.models.template import PROBE_ARGUMENTS, PROBE_CALL, PROBE_NAME, PROBE_OFFER, PROBE_TOOLS, ChatTemplate
from raylrl.models.written import written_turn

Template = dict[str, Any]  # A response template, which tells the parser how a reply is built.

OPENING = re.compile(r'<[^<>\s]*tool[^<>\s]*>|\[TOOL\w*\]|\{"name":', re.IGNORECASE)


@dataclass(frozen=True)
class Parsed:
    content: str
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    thinking: str | None = None
    fault: str | None = None
    """Why a call in it cannot be read. `content` is then all of the text."""


@dataclass(frozen=True)
class CallReader:
    template: Template
    cue: str
    """What the chat template writes before a reply, which may open its reasoning."""
    opening: str | None
    """How a call begins. Left in the text, it marks one that the parser passed over."""

    @staticmethod
    def fitting(chat: ChatTemplate, ends: Sequence[str], own: Template | None, model_type: str) -> "CallReader":
        """The first that reads back a call which the model's own chat template has written."""
        name, asked = chat.name, chat.render(PROBE_OFFER)
        cue = asked[len(commonprefix([asked, chat.render(PROBE_OFFER, cue=False)])) :]
        try:
            _, text, end = written_turn(chat, [*PROBE_OFFER, PROBE_CALL], ends)
        except ValueError as error:
            raise UsageError(f"{name} cannot be given tools, as {error}.") from None
        opening = found[0] if (found := OPENING.search(text)) else None
        for template in map(_keeping_all_text, _candidates(own, model_type)):
            reader = CallReader(template, cue, opening)
            if reader.read(text, end, PROBE_TOOLS).calls == [(PROBE_NAME, PROBE_ARGUMENTS)]:
                return reader
        raise UsageError(
            f"No known parser reads the tool calls of {name}, which look like {text!r:.200}. "
            f"Set models.{name}.response_template to a response template for transformers."
        )

    def read(self, text: str, end: str, tools: list[dict[str, Any]]) -> Parsed:
        """Some formats close a call with the stop token, `end`. Others would take that for text."""
        parsed = self._read(text.rstrip(), tools)
        return with_end if parsed.fault and not (with_end := self._read(text + end, tools)).fault else parsed

    def _read(self, text: str, tools: list[dict[str, Any]]) -> Parsed:
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(text, self.template, prefix=self.cue, tools=casting_schemas(self.template, tools))
            in_python = (call for it in message.get("python_calls", []) for call in python_calls(it))
            calls = [_name_and_arguments(it) for it in (*message.get("tool_calls", []), *in_python)]
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
            return Parsed(text, fault=first_line(error.__cause__ or error)[:200])
        if self.opening and self.opening in (message.get("content") or ""):
            return Parsed(text, fault="it is not in the format that was asked for")
        return Parsed(
            (message.get("content") or "").strip(), calls, message.get("thinking") or message.get("reasoning_content")
        )


def _candidates(own: Template | None, model_type: str) -> Iterator[Template]:
    yield from filter(None, [own, *FORMATS])
    from transformers.cli.serving.utils import get_response_template  # Last, as it imports torch.

    models = (SimpleNamespace(config=SimpleNamespace(model_type=it)) for it in (model_type, "gemma4"))
    yield from filter(None, (get_response_template(None, it) for it in models))


def _keeping_all_text(template: Template) -> Template:
    """Or what follows a call would replace what came before it."""
    fields = template.get("fields", {})
    if "content" not in fields or fields["content"].get("repeats"):
        return template
    return template | {"fields": fields | {"content": fields["content"] | {"repeats": True, "join": "\n"}}}


def _name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a call must be an object with a "name" and "arguments"')
    arguments = function.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" must be an object')
    json.dumps([function["name"], arguments], ensure_ascii=False).encode()  # Half a surrogate pair cannot be tokenised.
    return function["name"], arguments

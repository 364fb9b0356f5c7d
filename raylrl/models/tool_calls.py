"""How a model is shown tools, writes its calls, and has them read, by transformers' response parser."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any

from raylrl.errors import UsageError, first_line
from raylrl.messages import Message, tool_call
from raylrl.models.call_formats import FORMATS, python_calls

Template = dict[str, Any]
Render = Callable[[list[Message], bool], str]  # The flag adds the cue for a reply.

OPENS_THINKING = re.compile(r"<think>\s*\Z")
NO_THINKING = re.compile(r"\A\s*(<think>\s*)?</think>")
OPENING = re.compile(r'<[^<>\s]*tool[^<>\s]*>|\[TOOL\w*\]|\{"name":', re.IGNORECASE)

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "Any.", "parameters": _PARAMETERS}}]
_ASKED: list[Message] = [{"role": "tools", "content": "", "tools": _TOOLS}, {"role": "user", "content": "Call it."}]
_CALL = tool_call("probe_tool", {"word": "yes"}, "probe0000")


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
    def fitting(name: str, render: Render, ends: Sequence[str], own: Template | None, model_type: str) -> "CallReader":
        """The first that reads back a call which the model's own chat template has written."""
        asked = render(_ASKED, True)
        cue = asked[len(commonprefix([asked, render(_ASKED, False)])) :]
        text, end = written([*_ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], render, ends)
        opening = found[0] if (found := OPENING.search(text)) else None
        for template in map(_keeping_all_text, _candidates(own, model_type)):
            if (reader := CallReader(template, cue, opening)).read(text, end, _TOOLS).calls == [
                ("probe_tool", {"word": "yes"})
            ]:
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
            message = parse_response(text, self.template, prefix=self.cue, tools=tools)
            in_python = (call for it in message.get("python_calls", []) for call in python_calls(it))
            calls = [_name_and_arguments(it) for it in (*message.get("tool_calls", []), *in_python)]
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
            return Parsed(text, fault=first_line(error.__cause__ or error)[:200])
        if self.opening and self.opening in (message.get("content") or ""):
            return Parsed(text, fault="it is not in the format that was asked for")
        return Parsed(
            (message.get("content") or "").strip(), calls, message.get("thinking") or message.get("reasoning_content")
        )


def shows_tools(render: Render) -> bool:
    return "probe_tool" in render(_ASKED, True)


def written(conversation: list[Message], render: Render, ends: Sequence[str]) -> tuple[str, str]:
    """The last message as the model would write it, and the stop token after it."""
    before, whole = render(conversation[:-1], True), render(conversation, False)
    if not whole.startswith(before) and (opened := OPENS_THINKING.search(before)):
        # The template writes a past turn without the reasoning that its cue opens, and a reply must close that.
        start = before[: opened.start()]
        if whole.startswith(start):
            return up_to_end("</think>" + NO_THINKING.sub("", whole[len(start) :]), ends)
    shared = before if whole.startswith(before) else commonprefix([before, whole]).rpartition("\n")[0] + "\n"
    return up_to_end(whole[len(shared) :], ends)


def up_to_end(text: str, ends: Sequence[str]) -> tuple[str, str]:
    """What comes before the first stop token, and that token."""
    place, end = min(((text.index(it), it) for it in ends if it in text), default=(len(text), ""))
    return text[:place], end


def spelled_out(messages: list[Message]) -> list[Message]:
    """For a chat template that knows no tools: they, their calls and their results become plain text."""
    turns: list[Message] = []
    for role, run in groupby((it for it in messages if it["role"] != "tools"), lambda it: it["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{it['content']}\n</tool_response>" for it in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += ({"role": role, "content": with_calls(it)} for it in run)
    if messages[0]["role"] == "tools":
        listed = "\n".join(json.dumps(it["function"], ensure_ascii=False) for it in messages[0]["tools"])
        how = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
        turns[0]["content"] = f"You have these tools:\n{listed}\n{how}\n\n{turns[0]['content']}"
    return turns


def with_calls(message: Message) -> str:
    calls = (json.dumps(it["function"], ensure_ascii=False) for it in message.get("tool_calls", []))
    return str(message["content"] + "".join(f"<tool_call>{it}</tool_call>" for it in calls))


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

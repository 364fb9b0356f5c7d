"""Typed Python functions as tools: their schemas, and calls whose faults go back to the model."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from raylrl.errors import ModelFailure, RunError, SandboxFailure, UsageError, did_you_mean, first_line
from raylrl.messages import Message, as_turns

Functions = Sequence[Callable[..., Any]]


class CallFault(Exception):
    """A tool call went wrong. The message goes back to the model as the call's result."""


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, at a cost in tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.name = function, getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise UsageError(f"A tool must be a function with a name, and {function!r:.60} has none")
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            # By alias, as pydantic keeps names such as "schema" and "copy" for itself.
            fields: dict[str, Any] = {f"field_{place}": self._field(it) for place, it in enumerate(parameters)}
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (NameError, PydanticUserError) as error:
            raise UsageError(f"The types of the tool {self.name} have no JSON schema: {first_line(error)}") from None
        shown = {key: it for key, it in schema.items() if key not in ("title", "additionalProperties")}
        described = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": shown}
        self.schema = {"type": "function", "function": described}

    def _field(self, parameter: inspect.Parameter) -> tuple[Any, Any]:
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_named:
            raise UsageError(f"In the tool {self.name}, {parameter.name} must be a named parameter with a type")
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        return parameter.annotation, Field(default, alias=parameter.name)

    async def call(self, arguments: dict[str, Any], timeout_s: float) -> str:
        checked = self._checked(arguments)
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                result = await _in_own_thread(partial(self._function, **checked))
                result = await result if inspect.isawaitable(result) else result
        except (ModelFailure, SandboxFailure, RunError):  # Ours, so the model is not to learn from them.
            raise
        except CallFault:
            raise
        except (Exception, SystemExit) as error:
            late = f"{self.name} did not finish within {timeout_s:g} s."
            raise CallFault(late if deadline.expired() else f"{type(error).__name__}: {error}") from None
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values = self._arguments.model_validate(arguments)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
            raise CallFault(f"wrong arguments for {self.name}. {faults}.") from None
        return {str(it.alias): getattr(values, name) for name, it in self._arguments.model_fields.items()}


async def _in_own_thread(work: Callable[[], Any]) -> Any:
    """No thread can be killed, so calls that never return would fill any pool, and starve all later ones."""
    outcome = Future[Any]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except (SystemExit, StopIteration) as error:  # Neither can pass through an event loop.
            outcome.set_exception(CallFault(f"{type(error).__name__}: {error}"))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Toolbox:
    def __init__(self, functions: Functions) -> None:
        self._tools = {it.name: it for it in map(Tool, functions)}
        if len(self._tools) < len(functions):
            raise UsageError("Two tools have the same name")

    def offered_in(self, messages: Sequence[Message] | str) -> list[Message]:
        given = as_turns(messages)
        turns = [it for it in given if it["role"] != "tools"]
        schemas = [it.schema for it in self._tools.values()]
        options = {key: it for key, it in given[0].items() if key == "chat_template_kwargs"}
        return [{"role": "tools", "content": "", "tools": schemas, **options}, *turns] if schemas else turns

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float) -> str:
        if name not in self._tools:
            raise CallFault(f"there is no tool {name:.60}. {did_you_mean(name, self._tools)}")
        return await self._tools[name].call(arguments, timeout_s)


def with_tools(messages: Sequence[Message] | str, tools: Functions) -> list[Message]:
    """The conversation as `act` would begin it, for `demonstrations` and `first_prompts`."""
    return Toolbox(tools).offered_in(messages)

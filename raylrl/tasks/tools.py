"""Typed Python functions as tools: their schemas, and calls whose faults go back to the model."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from raylrl.conversation.types import Message
from raylrl.errors import UsageError, did_you_mean, errors_in, first_line, ours_in
from raylrl.messages import as_turns
from raylrl.tasks.threads import Threads, Unfinished

Functions = Sequence[Callable[..., Any]]


class CallFault(Exception):
    """A tool call went wrong. The message goes back to the model as the call's result."""


class Result(str):
    """The text of a call's result, as the model is shown it."""

    returned: str | list[Any]
    """What TRL would show a reward function: a list as it is, and anything else through `str`."""

    def __new__(cls, text: str, returned: str | list[Any]) -> "Result":
        result = super().__new__(cls, text)
        result.returned = returned
        return result

    @staticmethod
    def of_fault(fault: CallFault) -> "Result":
        return Result(f"Error: {fault}", str({"error": str(fault.__cause__ or fault)}))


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
        if isinstance(parameter.default, FieldInfo):  # As in `days: int = Field(3, le=7)`.
            return Annotated[parameter.annotation, parameter.default], Field(alias=parameter.name)
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        return parameter.annotation, Field(default, alias=parameter.name)

    async def call(self, arguments: dict[str, Any], threads: Threads, timeout_s: float) -> Result:
        checked = self._checked(arguments)
        try:
            result = await threads.call(partial(self._function, **checked), timeout_s=timeout_s)
        except Unfinished as error:
            raise CallFault(f"{error}.") from None
        except (Exception, SystemExit) as error:
            if ours := ours_in(error):  # The model is not to learn from our own failure.
                raise ours from None
            cause = errors_in(error)[0]
            raise CallFault(f"{type(cause).__name__}: {cause}") from cause
        return self._result_of(result)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # As JSON, in which even a strict model takes a list for a tuple, and a text for a date.
            values = self._arguments.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise CallFault(f"wrong arguments for {self.name}. {'; '.join(faults)}.") from None
        return {str(field.alias): getattr(values, name) for name, field in self._arguments.model_fields.items()}

    def _result_of(self, result: Any) -> Result:
        if isinstance(result, str):
            return Result(result, result)
        plain = _plain(result)
        text = json.dumps(plain, ensure_ascii=False)
        if not isinstance(result, list):
            return Result(text, str(result))
        if plain and all(map(_is_content_part, plain)):
            if any(part["type"] != "text" for part in plain):
                raise UsageError(f"The tool {self.name} returned an image, and pictures are not supported")
            text = "".join(part["text"] for part in plain)
        return Result(text, plain)


def _is_content_part(item: Any) -> bool:
    """TRL's tools may return a message's content in parts, such as {"type": "text", "text": "Done."}."""
    if not isinstance(item, dict):
        return False
    if item.get("type") == "text":
        return item.keys() == {"type", "text"} and isinstance(item["text"], str)
    return item.get("type") == "image" and "image" in item


def _plain(value: Any) -> Any:
    """A copy that JSON can hold, in which tuples are still tuples."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    try:
        return to_jsonable_python(value, fallback=str)
    except ValueError:  # Such as bytes that are no text.
        return str(value)


def _plain_key(key: Any) -> Any:
    return key if isinstance(key, str | int | float | None) else str(key)


class Toolbox:
    def __init__(self, functions: Functions, threads: Threads | None = None) -> None:
        self._threads = threads or Threads()
        self._tools = {tool.name: tool for tool in map(Tool, functions)}
        if len(self._tools) < len(functions):
            raise UsageError("Two tools have the same name")

    def offered_in(self, messages: Sequence[Message] | str) -> list[Message]:
        given = as_turns(messages)
        turns = [it for it in given if it["role"] != "tools"]
        schemas = [it.schema for it in self._tools.values()]
        options = {key: it for key, it in given[0].items() if key == "chat_template_kwargs"}
        return [{"role": "tools", "content": "", "tools": schemas, **options}, *turns] if schemas else turns

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float) -> Result:
        if name not in self._tools:
            raise CallFault(f"there is no tool {name:.60}. {did_you_mean(name, self._tools)}")
        return await self._tools[name].call(arguments, self._threads, timeout_s)


def with_tools(messages: Sequence[Message] | str, tools: Functions) -> list[Message]:
    """The conversation as `act` would begin it, for `demonstrations` and `first_prompts`."""
    return Toolbox(tools).offered_in(messages)

"""What an environment's `step` takes and returns, in the conventions of Gymnasium, OpenEnv and plain dictionaries."""

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter

from raylrl import Keywords, UsageError, read_json

OBSERVATION = ("observation", "observations", "obs", "next_observation")
DONE = ("done", "terminated", "truncated")
NOT_SHOWN = ("reward", *DONE, "info", "metadata")
EXPECTED = "expected (observation, reward, done), or a dictionary or an object with fields of those names"


class Outcome(NamedTuple):
    text: str
    reward: float | None = None
    is_done: bool = False
    is_bare: bool = False
    """Whether it was only an observation, with no place for a reward."""


def outcome_of(result: Any, *, is_step: bool) -> Outcome:
    """From what `reset` or `step` returned."""
    is_named = bool({"reward", *DONE} & set(getattr(result, "_fields", ())))
    if isinstance(result, tuple) and not is_named:
        return _from_sequence(result)
    if is_step and isinstance(result, list) and len(result) in (3, 4, 5) and isinstance(result[1], Real):
        return _from_sequence(tuple(result))  # As a tuple comes out of JSON.
    if isinstance(result, Mapping):
        return _from_dictionary(result, is_step=is_step)
    return _from_object(result)


def _from_sequence(result: tuple[Any, ...]) -> Outcome:
    match result:
        case [observation, reward, terminated, truncated, _]:
            return Outcome(_text(observation), reward, bool(terminated or truncated))
        case [observation, reward, terminated, bool(truncated)]:
            return Outcome(_text(observation), reward, bool(terminated or truncated))
        case [observation, reward, done, *_]:
            return Outcome(_text(observation), reward, bool(done))
        case [observation, dict()]:
            return Outcome(_text(observation), is_bare=True)
    raise UsageError(f"The environment returned {result!r:.80}; {EXPECTED}")


def _from_dictionary(result: Mapping[str, Any], *, is_step: bool) -> Outcome:
    key = next((name for name in OBSERVATION if name in result), None)
    others = [name for name, value in result.items() if name != key and name not in NOT_SHOWN and value is not None]
    if key and not others:
        return _around(result[key], result)
    if key and is_step:  # It may be a reward by another name, or for the policy to see, or a secret.
        raise UsageError(
            f"The environment's step returned `{others[0]}` beside `{key}`; {EXPECTED}. "
            f"Put anything else into `{key}` for the policy to see it, or into `info`"
        )
    return _among_fields(result, result)


def _from_object(result: Any) -> Outcome:
    named = _fields_of(result) or {}
    for name in ("observation", "reward", *DONE):  # Each may be a property.
        if hasattr(result, name):
            named[name] = getattr(result, name)
    if "observation" not in named:
        return _among_fields(named, result)
    outcome = _around(named["observation"], named)
    return outcome._replace(is_bare="reward" not in named and outcome.reward is None)


def _around(observation: Any, named: Mapping[str, Any]) -> Outcome:
    """Where the reward and the end stand beside the observation or else, as OpenEnv allows, within it."""
    found = _fields_of(observation) or {}
    found |= {name: value for name, value in named.items() if value is not None}
    text = _text(_without_scores(observation) if isinstance(observation, Mapping) else observation)
    return Outcome(text, found.get("reward"), any(found.get(name) for name in DONE))


def _among_fields(named: Mapping[str, Any], result: Any) -> Outcome:
    """Where the result is itself the observation, and may have the reward and the end among its fields."""
    if not named.keys() & {"reward", *DONE}:
        return Outcome(_text(result), is_bare=True)
    shown = {name: value for name, value in named.items() if name not in NOT_SHOWN}
    is_done = any(named.get(name) for name in DONE)
    return Outcome(_text_of_fields(shown), named.get("reward"), is_done, is_bare="reward" not in named)


def _fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, SimpleNamespace) or (hasattr(value, "reward") and hasattr(value, "__dict__")):
        return {name: field for name, field in vars(value).items() if not name.startswith("_")}
    return None


def _without_scores(named: Mapping[str, Any]) -> dict[str, Any]:
    """An OpenEnv observation has these beside what the policy may see."""
    return {name: value for name, value in named.items() if name not in ("reward", "done", "metadata")}


def _text_of_fields(shown: dict[str, Any]) -> str:
    """A single field needs no name."""
    return _text(shown if len(shown) > 1 else next(iter(shown.values()), None))


def _text(observation: Any) -> str:
    if isinstance(observation, Mapping):
        return json.dumps(dict(observation), ensure_ascii=False, default=lambda value: _fields_of(value) or str(value))
    if (named := _fields_of(observation)) is not None:
        return _text_of_fields(_without_scores(named))
    if (
        isinstance(observation, list)
        and observation
        and all(isinstance(turn, dict) and "role" in turn for turn in observation)
    ):
        return "\n".join(str(turn.get("content", "")) for turn in observation)
    return "" if observation is None else str(observation)


class ListTools(BaseModel):
    """With `CallTool`, the actions of an OpenEnv server that offers MCP tools. Its client sends any model as it is."""

    type: str = "list_tools"


class CallTool(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: str = "call_tool"
    tool_name: str
    arguments: dict[str, Any] = {}


def offers_mcp_tools(environment: Any) -> bool:
    return all(hasattr(environment, name) for name in ("list_tools", "_step_payload"))


def action_of(environment: Any, text: str) -> Any:
    """In the type that `step` asks for. Raises ValueError, for the policy to read, if the text gives none."""
    kind = _action_type(environment)
    space = getattr(environment, "action_space", None)
    if kind is int or hasattr(space, "n"):
        numbers = re.findall(r"-?\d{1,18}", text)
        if not numbers or (space is not None and int(numbers[-1]) not in space):
            raise ValueError("Answer with an action's number.")
        return int(numbers[-1])
    if kind is str:
        return text
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        schema = adapter.json_schema()
    except PydanticUserError:
        raise UsageError(f"The environment's step takes a {kind!r:.80}, which cannot be made from a text") from None
    given = read_json(text)
    # A model with one field to fill may be given just that field's value.
    names = schema.get("required") or [name for name in schema.get("properties", {}) if name != "metadata"]
    if len(names) == 1 and not (isinstance(given, dict) and names[0] in given):
        candidates: list[Any] = [{names[0]: text}, {names[0]: given}]
    elif isinstance(given, dict | list) and schema.get("type") != "string":
        candidates = [given, text]
    elif schema.get("required"):
        candidates = [{}]  # The error then names the fields.
    else:
        candidates = [text]
    faults = []
    for candidate in candidates:
        try:
            return adapter.validate_python(candidate)
        except ValueError as error:
            faults.append(error)
    raise faults[0]


def _action_type(environment: Any) -> Any:
    """The annotation of `step` or, where that is generic, what a subclass has filled in, as in EnvClient[Move, ...]."""
    client = getattr(environment, "async_client", environment)  # OpenEnv's `.sync()` wraps the real client.
    if offers_mcp_tools(client):
        return CallTool
    kind = _first_annotation(client.step)
    if isinstance(kind, TypeVar):
        kind = _filled_in(kind, getattr(client, "__orig_class__", type(client)))
    if (isinstance(kind, TypeVar) or kind is Any) and hasattr(client, "_step_payload"):
        kind = _first_annotation(client._step_payload)
    return str if isinstance(kind, TypeVar) or kind in (Any, object) else kind


def _first_annotation(method: Any) -> Any:
    name = next(iter(Keywords.of(method).named), "")
    annotation = inspect.signature(method).parameters[name].annotation if name else inspect.Parameter.empty
    if annotation is inspect.Parameter.empty:
        return Any
    # This one alone, as the others may name types that are imported only for a type checker.
    only = SimpleNamespace(__annotations__={name: annotation})
    with suppress(NameError):
        return get_type_hints(only, getattr(inspect.unwrap(method), "__globals__", {}), include_extras=True)[name]
    raise UsageError(f"The action's type in the environment's {method.__name__}, {annotation}, is not imported")


def _filled_in(variable: Any, kind: Any) -> Any:
    """What `variable` stands for in the class `kind`, which may itself have arguments."""
    origin = get_origin(kind) or kind
    for base in vars(origin).get("__orig_bases__", origin.__bases__):
        variable = _filled_in(variable, base)
    arguments = dict(zip(getattr(origin, "__parameters__", ()), get_args(kind), strict=False))
    return arguments.get(variable, variable) if isinstance(variable, TypeVar) else variable

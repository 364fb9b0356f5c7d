"""Turns the policy's answer into the action that an environment's `step` takes: a text, a number or a typed object.

OpenEnv is a library whose environments run in a server, and are played through a client object. Such a server may offer
tools by MCP, the Model Context Protocol.
"""

import inspect
import re
from types import SimpleNamespace
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter

from raylrl import Keywords, UsageError, read_json

INTEGER = re.compile(r"-?\d{1,18}")  # With at most 18 digits, it fits in a 64-bit action space.


class ListTools(BaseModel):
    """The action that asks an OpenEnv server for its MCP tools. OpenEnv's client sends any pydantic model as it is."""

    type: str = "list_tools"


class CallTool(BaseModel):
    """The action that calls one of an OpenEnv server's MCP tools."""

    model_config = ConfigDict(extra="forbid")

    type: str = "call_tool"
    tool_name: str
    arguments: dict[str, Any] = {}


def is_openenv_client(environment: Any) -> bool:
    """Returns whether the environment is a client of an OpenEnv server. Each of those defines `_step_payload`."""
    return hasattr(environment, "_step_payload")


def offers_mcp_tools(environment: Any) -> bool:
    return hasattr(environment, "list_tools") and is_openenv_client(environment)


def parse_action(environment: Any, text: str) -> Any:
    """Returns the action in the policy's text, in the type that the environment's `step` asks for.

    If the text holds no such action, raises `ValueError` with a message for the policy to read.
    """
    action_type = _action_type(environment)
    action_space = getattr(environment, "action_space", None)
    is_discrete = hasattr(action_space, "n")  # Gymnasium's `Discrete` has `n` actions.
    if action_type is int or is_discrete:
        return _numbered_action(text, action_space)
    if action_type is str:
        return text
    return _typed_action(text, action_type)


def _numbered_action(text: str, action_space: Any) -> int:
    """Returns the last number in the text. If there is an action space, the number must be in it."""
    numbers = INTEGER.findall(text)
    if numbers:
        action = int(numbers[-1])
        if action_space is None or action in action_space:
            return action
    raise ValueError("Answer with an action's number.")


def _typed_action(text: str, action_type: Any) -> Any:
    """Returns the text as an `action_type`. Of the values that the text may stand for, the first valid one is used."""
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(action_type)
        schema = adapter.json_schema()
    except PydanticUserError:
        raise UsageError(
            f"The environment's step takes a {action_type!r:.80}, which cannot be made from a text"
        ) from None
    errors = []
    for candidate in _candidate_values(text, schema):
        try:
            return adapter.validate_python(candidate)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _candidate_values(text: str, schema: dict[str, Any]) -> list[Any]:
    """Returns the values that the text may stand for, the likeliest first, given the action's JSON schema."""
    parsed = read_json(text)  # Any JSON in the text, repaired if need be, or else None.
    fields_to_fill = schema.get("required")
    if not fields_to_fill:  # Every OpenEnv action has `metadata`, which is not the policy's to fill.
        fields_to_fill = [name for name in schema.get("properties", {}) if name != "metadata"]

    if len(fields_to_fill) == 1:  # The policy may then give just that field's value.
        (field,) = fields_to_fill
        names_the_field = isinstance(parsed, dict) and field in parsed
        if not names_the_field:
            return [{field: text}, {field: parsed}]
    if isinstance(parsed, dict | list) and schema.get("type") != "string":
        return [parsed, text]
    if schema.get("required"):
        return [{}]  # Validating this fails, with an error that tells the policy which fields are required.
    return [text]


def _action_type(environment: Any) -> Any:
    """Returns the type that `step` takes, or `str` if nothing says what that is.

    The type is the annotation of `step`. Where that is a type variable, it is what a subclass has filled in, as in
    `EnvClient[Move, ...]`. Failing that, it is the annotation of an OpenEnv client's `_step_payload`.
    """
    client = getattr(environment, "async_client", environment)  # OpenEnv's `.sync()` wraps the real client.
    if offers_mcp_tools(client):
        return CallTool
    action_type = _first_annotation(client.step)
    if isinstance(action_type, TypeVar):
        client_type = getattr(client, "__orig_class__", type(client))  # Python sets this on `Client[Move]()`.
        action_type = _resolve_type_variable(action_type, client_type)
    is_unknown = isinstance(action_type, TypeVar) or action_type is Any
    if is_unknown and is_openenv_client(client):
        action_type = _first_annotation(client._step_payload)
    if isinstance(action_type, TypeVar) or action_type in (Any, object):
        return str
    return action_type


def _first_annotation(method: Any) -> Any:
    """Returns the type of the method's first parameter, or `Any` if it has no annotation."""
    parameter_names = Keywords.of(method).named  # All the parameters except *args and **kwargs.
    if not parameter_names:
        return Any
    name = parameter_names[0]
    annotation = inspect.signature(method).parameters[name].annotation
    if annotation is inspect.Parameter.empty:
        return Any
    # Only this annotation is evaluated, as the others may name types that are imported only for a type checker.
    annotation_holder = SimpleNamespace(__annotations__={name: annotation})
    module_globals = getattr(inspect.unwrap(method), "__globals__", {})
    try:
        return get_type_hints(annotation_holder, module_globals, include_extras=True)[name]
    except NameError:
        raise UsageError(
            f"The action's type in the environment's {method.__name__}, {annotation}, is not imported"
        ) from None


def _resolve_type_variable(variable: Any, generic_type: Any) -> Any:
    """Returns what a type variable of some base class stands for in `generic_type`, such as `MyClient[Move]`.

    Each class between the two may rename the variable or fill it in. A variable that none fills in is returned.
    """
    plain_class = get_origin(generic_type) or generic_type
    bases_with_arguments = vars(plain_class).get("__orig_bases__", plain_class.__bases__)
    for base in bases_with_arguments:
        variable = _resolve_type_variable(variable, base)
    if not isinstance(variable, TypeVar):
        return variable
    class_variables = getattr(plain_class, "__parameters__", ())
    argument_by_variable = dict(zip(class_variables, get_args(generic_type), strict=False))
    return argument_by_variable.get(variable, variable)

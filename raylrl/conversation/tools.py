"""Tools' schemas and calls, from the layouts that people save them in."""

from typing import Any

from raylrl.conversation.types import Schema, tool_call
from raylrl.values import describe, unpacked

ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")  # OpenAI's, Llama's, Anthropic's and LangChain's.
OF_A_CALL = ("name", "id", "call_id", "type", "index", *ARGUMENT_KEYS)
MAY_BE_NULL = ("default", "const")  # In a JSON schema, null means something only under these keys.


def read_calls(given: Any, number: int) -> list[dict[str, Any]]:
    """One call or a list of them, as objects or as JSON text. `number` is that of their message."""
    given = unpacked(given)
    calls = given if isinstance(given, list) else [given]
    return [_read_call(unpacked(call), number) for call in calls]


def _read_call(call: Any, number: int) -> dict[str, Any]:
    fault = ValueError(f"message {number} has the tool call {describe(call)}; expected a name and arguments")
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise fault
    arguments = unpacked(next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {}))
    others = [value for key, value in function.items() if key not in OF_A_CALL]
    if not isinstance(arguments, dict) or (not arguments and any(others)):  # They may be under a name of their own.
        raise fault
    return tool_call(function["name"], dict(arguments), str(call.get("id") or f"call{number:05}"))


def read_schemas(given: Any) -> list[Schema]:
    """A list of tools in OpenAI's form, from a list of those, of bare functions or of Anthropic's tools."""
    listed = unpacked(given)
    tools = [unpacked(tool) for tool in listed] if isinstance(listed, list) else None
    if tools is None or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools is {describe(given)}; expected a list of schemas")
    return [_read_schema(tool) for tool in tools]


def _read_schema(tool: dict[str, Any]) -> Schema:
    if _is_padded(tool):
        tool = _without_padding(tool)
    if "function" not in tool:
        function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
        tool = {"type": "function", "function": function}
    function = unpacked(tool["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"the tool {describe(tool['function'])} has no name")
    read = {}
    for key, value in function.items():
        if key in ("parameters", "input_schema"):
            read["parameters"] = unpacked(value)
        else:
            read[key] = value
    return tool | {"function": read}


def _is_padded(value: Any) -> bool:
    """Whether a schema has been through Arrow, which gives each object the keys of all the others, as nulls."""
    if isinstance(value, list):
        return any(map(_is_padded, value))
    if not isinstance(value, dict):
        return False
    meaningful: list[Any] = []
    for key, inner in value.items():
        if key == "properties" and isinstance(inner, dict):  # A parameter may itself be named "default".
            meaningful += inner.values()
        elif key not in MAY_BE_NULL:
            meaningful.append(inner)
    return None in meaningful or _is_padded(meaningful)


def _without_padding(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _without_padding(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value.get("properties"), dict) and isinstance(value.get("required"), list):
        kept["properties"] = _in_order(kept["properties"], value["required"])
    return kept


def _in_order(fields: dict[str, Any], names: list[Any]) -> dict[str, Any]:
    """The fields that `names` lists change places to follow its order. The others stay where they are."""
    listed = iter(sorted((key for key in fields if key in names), key=names.index))
    order = [next(listed) if key in names else key for key in fields]
    return {key: fields[key] for key in order}


def parameters_of(name: str, tools: list[Schema]) -> Schema:
    """The JSON schema of that tool's arguments. It is empty if no such tool is offered."""
    for tool in tools:
        parameters = tool["function"].get("parameters")
        if tool["function"]["name"] == name and isinstance(parameters, dict):
            return parameters
    return {}


def unpadded_arguments(value: Any, schema: Any) -> Any:
    """A call's arguments as they were before Arrow stored them.

    Arrow has one layout for all the calls in a column. A call so gains the other calls' arguments as nulls, takes their
    order, and has its whole numbers turned to floats if another call has a fraction. The tool's schema undoes that.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [unpadded_arguments(item, schema.get("items")) for item in value]
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if not isinstance(value, dict):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    kept = {key: unpadded_arguments(inner, properties.get(key)) for key, inner in value.items() if inner is not None}
    return _in_order(kept, list(properties)) if len(kept) < len(value) else kept


def has_foreign_nulls(arguments: dict[str, Any], schema: Schema) -> bool:
    """Whether a call has a null for an argument that its tool lacks, as in a JSON file that was written from Arrow."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return False
    return any(value is None and key not in properties for key, value in arguments.items())

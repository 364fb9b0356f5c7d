"""Reads tools' schemas and tool calls from the layouts that people save them in, and gives them OpenAI's layout.

Any list or object may also be given as JSON text. `describe` shows a value briefly, for an error message.
`message_number` names the message in errors, and a call that has no id gets one made from that number.

Data that has been stored in Arrow or Parquet is *padded*: all objects in a column share one layout, so each has gained
the others' keys, with null values, and has taken their order of keys. For example, {"a": 1} and {"b": 2} come back as
{"a": 1, "b": None} and {"a": None, "b": 2}. This file undoes that too.
"""

from typing import Any

from raylrl.conversation.types import Schema, tool_call
from raylrl.values import describe, parse_if_serialized

# A call's arguments are under one of these keys: OpenAI's, Llama's, Anthropic's or LangChain's.
ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
KNOWN_CALL_KEYS = ("name", "id", "call_id", "type", "index", *ARGUMENT_KEYS)
PARAMETER_KEYS = ("parameters", "input_schema")  # A tool's parameters are under OpenAI's key or Anthropic's.
NULLABLE_SCHEMA_KEYS = ("default", "const")  # In a JSON schema, null means something only under these keys.


def read_tool_calls(value: Any, message_number: int) -> list[dict[str, Any]]:
    """Returns the tool calls in `value`, which is one call or a list of calls. Raises ValueError for a bad call."""
    value = parse_if_serialized(value)
    calls = value if isinstance(value, list) else [value]
    return [_read_call(parse_if_serialized(call), message_number) for call in calls]


def _read_call(call: Any, message_number: int) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise _bad_call_error(call, message_number)
    # OpenAI nests the name and the arguments under "function". Other layouts have them in the call itself.
    function = parse_if_serialized(call.get("function") or call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _bad_call_error(call, message_number)

    arguments: Any = {}
    for key in ARGUMENT_KEYS:
        if function.get(key):
            arguments = parse_if_serialized(function[key])
            break
    if not isinstance(arguments, dict):
        raise _bad_call_error(call, message_number)
    # A call that seems to have no arguments may have them under an unknown key. Raise, so as not to lose them.
    values_of_unknown_keys = [value for key, value in function.items() if key not in KNOWN_CALL_KEYS]
    if not arguments and any(values_of_unknown_keys):
        raise _bad_call_error(call, message_number)

    # Several calls may so get one id. They get distinct ids, and are linked to their results, when a chat template is
    # applied. The key "call_id" is not read, as runs of release 0.1.0 hold rows out by the ids that are given here.
    call_id = call.get("id") or f"call{message_number:05}"
    return tool_call(function["name"], dict(arguments), str(call_id))


def _bad_call_error(call: Any, message_number: int) -> ValueError:
    return ValueError(f"message {message_number} has the tool call {describe(call)}; expected a name and arguments")


def read_tool_schemas(value: Any) -> list[Schema]:
    """Returns tools in OpenAI's layout, which is {"type": "function", "function": {"name": ...}}.

    Each tool in `value` may be in that layout, in Anthropic's, or be a bare function: only the inner dictionary.
    """
    elements = parse_if_serialized(value)
    if isinstance(elements, list):
        tools = [parse_if_serialized(element) for element in elements]
        if all(isinstance(tool, dict) for tool in tools):
            return [_read_schema(tool) for tool in tools]
    raise ValueError(f"tools is {describe(value)}; expected a list of schemas")


def _read_schema(tool: dict[str, Any]) -> Schema:
    if _is_padded(tool):
        tool = _without_padding(tool)
    if "function" not in tool:
        bare_function = dict(tool)
        if bare_function.get("type") == "function":
            del bare_function["type"]
        tool = {"type": "function", "function": bare_function}

    function = parse_if_serialized(tool["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"the tool {describe(tool['function'])} has no name")
    standard_function = {}
    for key, value in function.items():
        if key in PARAMETER_KEYS:
            standard_function["parameters"] = parse_if_serialized(value)
        else:
            standard_function[key] = value
    return tool | {"function": standard_function}


def _is_padded(schema_part: Any) -> bool:
    """Returns whether a part of a schema has a null, at any depth, where a JSON schema gives null no meaning."""
    if isinstance(schema_part, list):
        return any(_is_padded(element) for element in schema_part)
    if not isinstance(schema_part, dict):
        return False
    non_nullable_values: list[Any] = []
    for key, value in schema_part.items():
        if key == "properties" and isinstance(value, dict):
            # The keys in here are parameters' names, and a parameter may itself be named "default".
            non_nullable_values += value.values()
        elif key not in NULLABLE_SCHEMA_KEYS:
            non_nullable_values.append(value)
    return None in non_nullable_values or _is_padded(non_nullable_values)


def _without_padding(schema_part: Any) -> Any:
    """Returns a part of a schema without its null values, and with its properties in the order of `required`."""
    if isinstance(schema_part, list):
        return [_without_padding(element) for element in schema_part]
    if not isinstance(schema_part, dict):
        return schema_part
    unpadded = {key: _without_padding(value) for key, value in schema_part.items() if value is not None}
    if isinstance(schema_part.get("properties"), dict) and isinstance(schema_part.get("required"), list):
        # Padding has lost the properties' original order, and the list `required` is the only trace of it.
        unpadded["properties"] = _reordered(unpadded["properties"], schema_part["required"])
    return unpadded


def _reordered(fields: dict[str, Any], order: list[Any]) -> dict[str, Any]:
    """Returns `fields`, in which the keys that `order` lists have swapped places to follow it. Others stay in place.

    For example, the keys b, x, a with the order [a, b] become a, x, b.
    """
    listed_keys = [key for key in fields if key in order]
    listed_keys_in_order = iter(sorted(listed_keys, key=order.index))
    reordered = {}
    for old_key in fields:
        new_key = next(listed_keys_in_order) if old_key in order else old_key
        reordered[new_key] = fields[new_key]
    return reordered


def parameter_schema_of(tool_name: str, tools: list[Schema]) -> Schema:
    """Returns the JSON schema of the named tool's arguments. The schema is empty if `tools` has no such tool."""
    for tool in tools:
        parameters = tool["function"].get("parameters")
        if tool["function"]["name"] == tool_name and isinstance(parameters, dict):
            return parameters
    return {}


def unpadded_arguments(value: Any, schema: Any) -> Any:
    """Returns a call's arguments, or a value within them, as they were before Arrow stored them.

    Besides padding a call, Arrow turns its whole numbers into floats if another call has a fraction in the same place.
    `schema`, which is the JSON schema for `value`, shows which values were integers, and the order of the keys.
    """
    if not isinstance(schema, dict):
        schema = {}
    if isinstance(value, list):
        return [unpadded_arguments(element, schema.get("items")) for element in value]
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if not isinstance(value, dict):
        return value

    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    unpadded = {}
    for key, inner_value in value.items():
        if inner_value is not None:
            unpadded[key] = unpadded_arguments(inner_value, properties.get(key))
    was_padded = len(unpadded) < len(value)
    return _reordered(unpadded, list(properties)) if was_padded else unpadded


def has_nulls_for_unknown_parameters(arguments: dict[str, Any], schema: Schema) -> bool:
    """Returns whether a call has a null for a parameter that its tool lacks, which shows that it is padded."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return False
    return any(value is None and key not in properties for key, value in arguments.items())

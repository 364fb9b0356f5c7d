"""Tells transformers' response parser which types a tool's arguments have, so that it can cast them.

Some model families write each argument of a tool call as bare text, such as <parameter=count>7</parameter>. Only the
tool's JSON schema can then say whether the number 7 or the string "7" is meant.
"""

from typing import Any

JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    str: "string",
}
ANY_TYPE = list(JSON_TYPE_NAMES.values())


def schemas_for_casting(response_template: dict[str, Any], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the tools' schemas, reduced to a list of the allowed types for each parameter.

    The parser reads only a parameter's `type`. A pydantic model or an enum has a `$ref` instead, so the parser would
    leave its value a string.

    `response_template` is the parser's description of how the model writes a reply. If the model writes calls as JSON,
    no schemas are returned, because JSON already tells "007" from 7.
    """
    calls_field = response_template.get("fields", {}).get("tool_calls", {})
    if calls_field.get("content") == "json":
        return []
    schemas = []
    for tool in tools:
        # A schema may come with or without OpenAI's {"type": "function", "function": ...} wrapper.
        function = tool.get("function", tool)
        parameters = function.get("parameters") or {}
        properties = parameters.get("properties") or {}
        typed_properties = {name: {"type": _allowed_types(schema, parameters)} for name, schema in properties.items()}
        typed_function = {"name": function.get("name"), "parameters": {"properties": typed_properties}}
        schemas.append({"type": "function", "function": typed_function})
    return schemas


def _allowed_types(schema: Any, root_schema: dict[str, Any], followed_references: tuple[str, ...] = ()) -> list[str]:
    """Returns the names of the types that `schema`, which is a part of `root_schema`, allows.

    `followed_references` are the `$ref`s that led to `schema`. They may be circular, so no `$ref` is followed twice.
    """
    if not isinstance(schema, dict):
        return ANY_TYPE
    types = ["null"] if schema.get("nullable") else []
    choices = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if "type" in schema:
        types += schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    elif "$ref" in schema:
        reference = str(schema["$ref"])
        if reference not in followed_references:
            referred_schema = _resolve_reference(reference, root_schema)
            types += _allowed_types(referred_schema, root_schema, (*followed_references, reference))
    elif choices:
        for choice in choices:
            types += _allowed_types(choice, root_schema, followed_references)
    elif "enum" in schema or "const" in schema:
        allowed_values = schema.get("enum") or [schema.get("const")]
        for value in allowed_values:
            types.append(JSON_TYPE_NAMES[type(value)])
    else:
        return ANY_TYPE
    return types


def _resolve_reference(reference: str, root_schema: dict[str, Any]) -> Any:
    """Returns the part of `root_schema` that a reference such as #/$defs/Place names, or None if there is none."""
    _hash_sign, *keys = reference.split("/")
    part: Any = root_schema
    for key in keys:
        if not isinstance(part, dict):
            return None
        part = part.get(key)
    return part

"""The ways in which model families write a tool call, as response templates for transformers' parser."""

import ast
from typing import Any

_ANCHOR = {"start_anchor_pattern": r"(?s)\A.*?(?=<think>|\Z)"}
_PROSE = {"thinking": {"open": "<think>", "close": "</think>", "content": "text"}, "content": {"content": "text"}}
_JSON = {"repeats": True, "content": "json"}
TAGGED = _ANCHOR | {"fields": _PROSE | {"tool_calls": _JSON | {"open": "<tool_call>", "close": "</tool_call>"}}}
_BARE_CALL = {
    "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"(?:parameters|arguments)":',
    "close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>\s*)?\Z",
    "transform": {"name": "{name}", "arguments": "{content}"},
}
BARE = _ANCHOR | {"fields": _PROSE | {"tool_calls": _JSON | _BARE_CALL}}  # Llama 3's.
_ELEMENTS = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "repeats": True,
    "content": "xml-inline",
    # Only one line break on each side is markup. transformers' own template would strip a value's indent too.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
XML = _ANCHOR | {"fields": _PROSE | {"tool_calls": _ELEMENTS}}  # Qwen3-Coder's and Qwen3.5's.
_KEYED = {
    "open_pattern": r"<tool_call>\s*(?P<name>[\w.-]+)\s*(?=<)",
    "close_pattern": "</tool_call>",
    "content_args": {"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
}
GLM = _ANCHOR | {"fields": _PROSE | {"tool_calls": _ELEMENTS | _KEYED}}
_NAMED = _JSON | {"transform": {"name": "{name}", "arguments": "{content}"}}
_BRACKETED = {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])|\Z",
}
MISTRAL = _ANCHOR | {"fields": _PROSE | {"tool_calls": _NAMED | _BRACKETED}}
_ADDRESSED = {  # The recipient may stand before the channel or after it.
    "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)[^{]*?<\|message\|>",
    "close_pattern": r"<\|call\|>|\Z",
}
_CHANNELS = {
    "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "content": "text"},
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>",
        "close_pattern": r"<\|(?:end|return)\|>|\Z",
        "content": "text",
    },
}
HARMONY = _ANCHOR | {"fields": _CHANNELS | {"tool_calls": _NAMED | _ADDRESSED}}  # gpt-oss's.
_IN_PYTHON = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "repeats": True, "content": "text"}
PYTHON = _ANCHOR | {"fields": _PROSE | {"python_calls": _IN_PYTHON}}  # LFM2's.
FORMATS = (TAGGED, XML, BARE, GLM, MISTRAL, HARMONY, PYTHON)
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
JSON_TYPES = {
    dict: "object",
    list: "array",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    str: "string",
}
ANY_TYPE = list(JSON_TYPES.values())


def python_calls(text: str) -> list[dict[str, Any]]:
    """Of a list such as [add(a=1, b=2)], which is parsed and never run. Raises ValueError or SyntaxError."""
    tree, calls = ast.parse(text.strip(), mode="eval").body, []
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(it.arg for it in call.keywords):
            raise ValueError("a call must be written as name(argument=value)")
        arguments = {it.arg: ast.literal_eval(_WithConstants().visit(it.value)) for it in call.keywords}
        calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    return calls


class _WithConstants(ast.NodeTransformer):
    """Chat templates write a nested value as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def casting_schemas(template: dict[str, Any], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools by which transformers' parser is to cast a call's arguments, in a format that writes each as bare text.

    The parser reads only a parameter's `type`. It would leave a model or an enum, which is a `$ref`, as a string.
    """
    if template.get("fields", {}).get("tool_calls", {}).get("content") == "json":
        return []  # There, "007" and 7 differ as they are written.
    schemas = []
    for tool in tools:
        function = tool.get("function", tool)
        parameters = function.get("parameters") or {}
        properties = {}
        for name, schema in (parameters.get("properties") or {}).items():
            properties[name] = {"type": _json_types(schema, parameters)}
        described = {"name": function.get("name"), "parameters": {"properties": properties}}
        schemas.append({"type": "function", "function": described})
    return schemas


def _json_types(schema: Any, root: dict[str, Any], followed: tuple[str, ...] = ()) -> list[str]:
    """The types that a JSON schema allows. `followed` has the references that led to it, as one may be circular."""
    if not isinstance(schema, dict):
        return ANY_TYPE
    types = ["null"] if schema.get("nullable") else []
    choices = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if "type" in schema:
        types += schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    elif "$ref" in schema:
        reference = str(schema["$ref"])
        if reference not in followed:
            types += _json_types(_referred_to(reference, root), root, (*followed, reference))
    elif choices:
        for choice in choices:
            types += _json_types(choice, root, followed)
    elif "enum" in schema or "const" in schema:
        for value in schema.get("enum") or [schema.get("const")]:
            types.append(JSON_TYPES[type(value)])
    else:
        return ANY_TYPE
    return types


def _referred_to(reference: str, root: dict[str, Any]) -> Any:
    """The part of `root` that a reference such as #/$defs/Place names, or None."""
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found

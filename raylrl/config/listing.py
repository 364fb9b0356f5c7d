"""Lists every setting of a settings class with its value and its meaning, for `--help` and docs/settings.md.

A setting's meaning is the docstring under its field. A *section* is a field that holds a group of further settings.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from raylrl.config.kinds import is_section
from raylrl.config.overrides import SettingsTree


class ListedSetting(NamedTuple):
    key: str
    value: str
    """The value as a user would type it on the command line, after the equals sign."""
    meaning: str


def list_settings(schema: type[BaseModel], values: SettingsTree, prefix: str = "") -> Iterator[ListedSetting]:
    """Yields each setting of `schema`, with its value in the nested dictionary `values`, or else its default.

    A dictionary of sections, such as `models`, is listed once for each name that it has in `values`.
    """
    for name, field in schema.model_fields.items():
        annotation: Any = field.annotation
        key = prefix + name
        inner_values = values[name] if isinstance(values.get(name), dict) else {}
        if is_section(annotation):
            section_defaults = field.default.model_dump() if isinstance(field.default, BaseModel) else {}
            yield from list_settings(annotation, section_defaults | inner_values, f"{key}.")
            continue
        if get_origin(annotation) is dict:
            _, entry_type = get_args(annotation)
            if is_section(entry_type):
                for entry_name, entry_values in inner_values.items():
                    yield from list_settings(entry_type, entry_values, f"{key}.{entry_name}.")
                continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        yield ListedSetting(key, _command_line_text(values.get(name, default)), _meaning(schema, name))


def _command_line_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str, separators=(",", ": "))  # YAML needs the space after a colon.


def _meaning(schema: type[BaseModel], name: str) -> str:
    """Returns the description of the field `name`, followed by its choices if it has several."""
    field = schema.model_fields[name]
    meaning = field.description or _inherited_docstring(schema, name)
    choices = _choices(field.annotation)
    if len(choices) > 1:
        meaning += f" One of: {', '.join(choices)}."
    return meaning.strip()


def _choices(annotation: Any) -> list[str]:
    """Returns the values of every `Literal` within `annotation`."""
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation)]
    choices = []
    for argument in get_args(annotation):
        choices += _choices(argument)
    return choices


def _inherited_docstring(schema: type[BaseModel], name: str) -> str:
    """Returns the docstring of the field `name` in `schema`, or in the nearest base class that has one, or else ""."""
    for base_class in schema.__mro__:
        docstring = _field_docstrings(base_class).get(name)
        if docstring:
            return docstring
    return ""


@cache
def _field_docstrings(schema: type) -> dict[str, str]:
    """Returns the docstring of each field that the class itself declares, on one line, by the field's name.

    pydantic can read such docstrings too, but it would parse the source in every process that imports the settings.
    """
    if not is_section(schema) or schema is BaseModel:
        return {}
    docstrings = {}
    for statement, next_statement in pairwise(_class_body(schema)):
        match statement, next_statement:
            # This is `name: type = default`, followed by a string.
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _class_body(schema: type) -> list[ast.stmt]:
    for node in ast.walk(_syntax_tree(inspect.getmodule(schema))):
        if isinstance(node, ast.ClassDef) and node.name == schema.__name__:
            return node.body
    return []


@cache
def _syntax_tree(module: Any) -> ast.Module:
    try:
        return ast.parse(inspect.getsource(module))
    except (OSError, TypeError):  # The module has no source file, as in a notebook.
        return ast.parse("")

"""Every setting of a type, with its default and its meaning, which is the docstring under the field."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from raylrl.config.kinds import is_section
from raylrl.config.overrides import Tree


class Setting(NamedTuple):
    key: str
    value: str
    """As it would be typed."""
    meaning: str


def listing(schema: type[BaseModel], values: Tree, prefix: str = "") -> Iterator[Setting]:
    """`values` replace the type's own defaults. A table of sections, such as `models`, is listed by its names there."""
    for name, field in schema.model_fields.items():
        kind: Any = field.annotation
        inner = values[name] if isinstance(values.get(name), dict) else {}
        if is_section(kind):
            own = field.default.model_dump() if isinstance(field.default, BaseModel) else {}
            yield from listing(kind, own | inner, f"{prefix}{name}.")
        elif get_origin(kind) is dict and is_section(entry := get_args(kind)[1]):
            for entry_name, given in inner.items():
                yield from listing(entry, given, f"{prefix}{name}.{entry_name}.")
        else:
            value = values.get(name, None if field.is_required() else field.get_default(call_default_factory=True))
            meaning = field.description or next(filter(None, (_docstrings(it).get(name) for it in schema.__mro__)), "")
            choices = f" One of: {', '.join(found)}." if (found := _choices(kind))[1:] else ""
            yield Setting(prefix + name, _typed(value), (meaning + choices).strip())


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ": "))


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return [choice for it in get_args(kind) for choice in _choices(it)]


@cache
def _docstrings(schema: type) -> dict[str, str]:
    """Read here, and not by pydantic, which would parse the source in every process that imports a setting."""
    if not is_section(schema) or schema is BaseModel:
        return {}
    found = {}
    for field, after in pairwise(_body(schema)):
        match field, after:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def _body(schema: type) -> list[ast.stmt]:
    classes = (it for it in ast.walk(_parsed(inspect.getmodule(schema))) if isinstance(it, ast.ClassDef))
    return next((it.body for it in classes if it.name == schema.__name__), [])


@cache
def _parsed(module: Any) -> ast.Module:
    try:
        return ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        return ast.parse("")

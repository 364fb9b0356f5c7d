"""What a setting's text stands for. That follows from the setting's declaration, and not from the text."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from os import PathLike
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr


class Kind(Enum):
    """A setting gets one by `Annotated`. On a list or a table, it holds for all the values in there."""

    TEXT = auto()
    """Words or names, which are stored and given back exactly as they are."""
    PLACE = auto()
    """A file, a folder or a pattern, which may be relative to the working directory, or else a URL or a hub id."""
    ADDRESS = auto()
    """A URL or a name, which means the same in any working directory."""
    CODE = auto()
    """A Python file or an installed module, perhaps with a name in it after a colon."""
    SECRET = auto()


Text = Annotated[str, Kind.TEXT]
Place = Annotated[str, Kind.PLACE]
Code = Annotated[str, Kind.CODE]
KIND_OF_TYPE = {PathLike: Kind.PLACE, AnyUrl: Kind.ADDRESS, SecretStr: Kind.SECRET, SecretBytes: Kind.SECRET}
SourceTypes = Mapping[str, type[BaseModel]]
"""The settings' type of each named source's task, by the source's key."""


@dataclass(frozen=True)
class Leaf:
    """One value in a tree of settings that is neither a list nor a table."""

    path: tuple[str, ...]
    """The names that lead to it. A list adds none."""
    value: Any
    kind: Kind | None
    types: tuple[Any, ...]
    """Those that its declaration allows."""

    @property
    def key(self) -> str:
        return ".".join(self.path)


def rewritten(tree: Any, schema: type[BaseModel], change: Callable[[Leaf], Any], sources: SourceTypes | None) -> Any:
    """A copy of `tree`, with `change` applied to each leaf. The tree may be as the user gave it, and unchecked."""

    def visit(value: Any, annotation: Any, path: tuple[str, ...], kind: Kind | None) -> Any:
        types, kind = _unpacked(annotation, kind)
        if isinstance(value, dict):
            table = {}
            for name, inner in value.items():
                if section := _section_among(types):
                    source_type = (sources or {}).get(".".join(path), schema)
                    table[name] = visit(inner, _field_type(section, name, source_type), (*path, str(name)), None)
                else:
                    table[name] = visit(inner, _entry_type(types), (*path, str(name)), kind)
            return table
        if isinstance(value, list | tuple):
            # A list may stand for a table whose entries get their names later, as with data.train.
            item_type = _item_type(types) or _entry_type(types)
            return type(value)(visit(item, item_type, path, kind) for item in value)
        if isinstance(value, str) and str not in types and (item_type := _item_type(types)):  # A CommaList.
            return with_parts_changed(value, lambda part: visit(part, item_type, path, kind))
        return change(Leaf(path, value, kind, types))

    return visit(tree, schema, (), None)


def leaves(tree: Any, schema: type[BaseModel], sources: SourceTypes | None = None) -> list[Leaf]:
    found = []

    def note(leaf: Leaf) -> Any:
        found.append(leaf)
        return leaf.value

    rewritten(tree, schema, note, sources)
    return found


def with_parts_changed(text: str, change: Callable[[str], str]) -> str:
    """Applies `change` to each part between commas, and keeps the spaces around it."""
    parts = []
    for part in text.split(","):
        parts.append(part.replace(part.strip(), change(part.strip()), 1))
    return ",".join(parts)


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _unpacked(annotation: Any, kind: Kind | None) -> tuple[tuple[Any, ...], Kind | None]:
    """The plain types that `annotation` allows, and the kind that it declares, or else `kind`."""
    types = []
    for member in _members(annotation):
        if isinstance(member, Kind):
            kind = member
            continue
        types.append(member)
        for base, kind_of_base in KIND_OF_TYPE.items():
            if isinstance(member, type) and issubclass(member, base):
                kind = kind_of_base
    return tuple(types), kind


def _members(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _members(arguments[0])
        yield from (mark for mark in arguments[1:] if isinstance(mark, Kind))
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _members(argument)
    else:
        yield annotation


def _section_among(types: tuple[Any, ...]) -> Any:
    return next(filter(is_section, types), None)


def _field_type(section: type[BaseModel], name: str, source_type: type[BaseModel]) -> Any:
    """A named source takes further keys: those of `data`, and those of its task, whose type is `source_type`."""
    holders: list[Any] = [section]
    if section.model_config.get("extra") == "allow":
        holders += [source_type, source_type.model_fields["data"].annotation]
    for holder in holders:
        if name in holder.model_fields:
            return holder.model_fields[name].rebuild_annotation()
    return Any


def _entry_type(types: tuple[Any, ...]) -> Any:
    for candidate in types:
        if _is_generic_of(candidate, Mapping):
            return get_args(candidate)[-1]
    return Any


def _item_type(types: tuple[Any, ...]) -> Any:
    """None unless one of `types` is a list, a tuple or a set of something."""
    for candidate in types:
        if _is_generic_of(candidate, Collection) and not _is_generic_of(candidate, Mapping):
            return get_args(candidate)[0]
    return None


def _is_generic_of(annotation: Any, base: type) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, base) and bool(get_args(annotation))

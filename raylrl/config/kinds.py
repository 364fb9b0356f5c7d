"""What the text of a setting stands for, such as a path or a secret, and how to visit all the values of one kind.

A value's kind follows from its setting's declared type, and never from the text: a prompt that looks like a path is
still a prompt. Kinds decide what is masked before settings are stored, and which paths are made absolute when a stored
run is opened from another directory.

A *tree* is a nested dictionary of settings, and its *schema* is the pydantic class that declares them. A *section* is a
group of settings that has such a class, and a *table* is a dictionary whose entries the user names. A *leaf* is one
value in a tree. A *named source* is one of several sets of rows, such as `data.train.math`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from os import PathLike
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr


class Kind(Enum):
    """A setting declares its kind with `Annotated`. On a list or a table, the kind holds for all the values in it."""

    TEXT = auto()
    """Words or names, which are stored and given back exactly as they are."""
    PLACE = auto()
    """A file, a folder or a pattern, which may be relative to the working directory, or else a URL or a hub id."""
    ADDRESS = auto()
    """A URL or a name, which means the same in any working directory."""
    CODE = auto()
    """A Python file or an installed module, perhaps with a name in it after a colon."""
    SECRET = auto()
    """A credential, which is never printed or stored."""


VerbatimText = Annotated[str, Kind.TEXT]
Place = Annotated[str, Kind.PLACE]
CodeReference = Annotated[str, Kind.CODE]
# A setting of one of these types has a kind without declaring one.
KIND_OF_TYPE = {PathLike: Kind.PLACE, AnyUrl: Kind.ADDRESS, SecretStr: Kind.SECRET, SecretBytes: Kind.SECRET}
SchemasBySource = Mapping[str, type[BaseModel]]
"""Maps a named source's key, such as "data.train.math", to the schema of that source's task."""


@dataclass(frozen=True)
class Leaf:
    """One value in a tree of settings that is neither a list nor a dictionary."""

    path: tuple[str, ...]
    """The names that lead to the value. All items of a list have the path of the list."""
    value: Any
    kind: Kind | None
    types: tuple[Any, ...]
    """The types that the setting's declaration allows for the value."""

    @property
    def key(self) -> str:
        return ".".join(self.path)


def map_leaves(
    tree: Any, schema: type[BaseModel], change: Callable[[Leaf], Any], sources: SchemasBySource | None
) -> Any:
    """Returns a copy of `tree` in which each leaf is replaced by what `change` returns for it.

    The tree may be as the user gave it, with unknown names and values of the wrong type.
    """
    schemas_of_sources = sources or {}

    def visit(value: Any, annotation: Any, path: tuple[str, ...], outer_kind: Kind | None) -> Any:
        types, declared_kind = _types_and_kind(annotation)
        kind = declared_kind or outer_kind
        if isinstance(value, dict):
            return visit_dictionary(value, types, path, kind)

        item_type = _item_type(types)
        if isinstance(value, list | tuple):
            # data.train=[a.csv,b.csv] is a list for now, although its type is a table. Its entries are named later.
            item_type = item_type or _entry_type(types)
            items = [visit(item, item_type, path, kind) for item in value]
            return type(value)(items)
        if isinstance(value, str) and str not in types and item_type:  # A list that is written as "a,b".
            return map_comma_separated(value, lambda part: visit(part, item_type, path, kind))
        return change(Leaf(path, value, kind, types))

    def visit_dictionary(
        dictionary: dict[Any, Any], types: tuple[Any, ...], path: tuple[str, ...], kind: Kind | None
    ) -> dict[Any, Any]:
        section = _section_among(types)
        changed = {}
        for name, value in dictionary.items():
            inner_path = (*path, str(name))
            if section:  # Each field of a section declares its own kind.
                task_schema = schemas_of_sources.get(".".join(path), schema)
                changed[name] = visit(value, _field_type(section, name, task_schema), inner_path, outer_kind=None)
            else:
                changed[name] = visit(value, _entry_type(types), inner_path, kind)
        return changed

    return visit(tree, schema, path=(), outer_kind=None)


def setting_leaves(tree: Any, schema: type[BaseModel], sources: SchemasBySource | None = None) -> list[Leaf]:
    """Returns all the leaves of `tree`, in order."""
    all_leaves = []

    def collect(leaf: Leaf) -> Any:
        all_leaves.append(leaf)
        return leaf.value

    map_leaves(tree, schema, collect, sources)
    return all_leaves


def map_comma_separated(text: str, change: Callable[[str], str]) -> str:
    """Returns `text` with `change` applied to each part between commas. The spaces around each part are kept."""
    changed_parts = []
    for part in text.split(","):
        stripped = part.strip()
        changed_parts.append(part.replace(stripped, change(stripped), 1))
    return ",".join(changed_parts)


def is_section(annotation: Any) -> bool:
    """Returns whether `annotation` is a pydantic class, and so declares a group of settings."""
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _types_and_kind(annotation: Any) -> tuple[tuple[Any, ...], Kind | None]:
    """Returns the plain types that `annotation` allows, and any kind that it declares.

    For `Place | None`, they are `(str, NoneType)` and `Kind.PLACE`.
    """
    types = []
    kind = None
    for member in _members(annotation):
        if isinstance(member, Kind):
            kind = member
            continue
        types.append(member)
        for base_type, kind_of_base in KIND_OF_TYPE.items():
            if isinstance(member, type) and issubclass(member, base_type):
                kind = kind_of_base
    return tuple(types), kind


def _members(annotation: Any) -> Iterator[Any]:
    """Yields the plain types and the `Kind`s inside `annotation`, through any unions and `Annotated`."""
    origin = get_origin(annotation)
    if origin is Annotated:
        inner_type, *marks = get_args(annotation)
        yield from _members(inner_type)
        yield from (mark for mark in marks if isinstance(mark, Kind))
    elif origin in (Union, UnionType):
        for alternative in get_args(annotation):
            yield from _members(alternative)
    else:
        yield annotation


def _section_among(types: tuple[Any, ...]) -> Any:
    """Returns the first of `types` that is a section, or None."""
    for candidate in types:
        if is_section(candidate):
            return candidate
    return None


def _field_type(section: type[BaseModel], name: str, task_schema: type[BaseModel]) -> Any:
    """Returns the declared type of the setting `name` in `section`, or `Any` if it is not declared.

    A section that allows extra keys is a named source of rows. It may hold settings of its task, whose schema is
    `task_schema`, and settings of `data`.
    """
    declaring_classes: list[Any] = [section]
    if section.model_config.get("extra") == "allow":
        data_section = task_schema.model_fields["data"].annotation
        declaring_classes += [task_schema, data_section]
    for declaring_class in declaring_classes:
        if name in declaring_class.model_fields:
            # pydantic takes the marks of `Annotated` off a field's annotation. This puts them back.
            return declaring_class.model_fields[name].rebuild_annotation()
    return Any


def _entry_type(types: tuple[Any, ...]) -> Any:
    """Returns V if one of `types` is a mapping such as `dict[str, V]`, and otherwise `Any`."""
    for candidate in types:
        if _is_generic_of(candidate, Mapping):
            return get_args(candidate)[-1]
    return Any


def _item_type(types: tuple[Any, ...]) -> Any:
    """Returns T if one of `types` is a list, a tuple or a set of T, and otherwise None."""
    for candidate in types:
        if _is_generic_of(candidate, Collection) and not _is_generic_of(candidate, Mapping):
            return get_args(candidate)[0]
    return None


def _is_generic_of(annotation: Any, base: type) -> bool:
    """Returns whether `annotation` is a subclass of `base` with type arguments, as `list[str]` is of `Collection`."""
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, base) and bool(get_args(annotation))

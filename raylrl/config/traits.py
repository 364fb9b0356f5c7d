"""Traits: what the rest of raylrl must know about a setting, declared on the setting's own field.

    lr: Annotated[NonNegativeFloat, Trait.MAY_CHANGE] = 1e-6

A trait on a field that holds a section (a group of settings, such as `loss`) applies to every setting in that section.
A trait on a field that holds a dictionary applies to each of its entries. A setting with no trait gets the cautious
treatment: it may not change on a resume, and a change to it makes cached rows stale.

What a setting's *text* stands for, such as a path or a secret, is declared in the same way, with `kinds.Kind`.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, get_args

from pydantic import BaseModel

from raylrl.config.kinds import is_section


class Trait(Enum):
    # What a resume or a fork (a new run that starts from another's checkpoint) may change.
    MAY_CHANGE = auto()
    """A resumed run may have another value than it had before."""
    CANNOT_TURN_ON = auto()
    """Although the setting may change, a resume may not raise it from 0, as the run lacks what it would then need."""
    CANNOT_TURN_OFF = auto()
    """Although the setting may change, a resume may not set it to 0."""
    MAY_MOVE = auto()
    """The setting says where something is, or how to read it. A resume compares what is read, and not the setting."""
    FIXED_IN_A_FORK = auto()
    """The setting decides which tensors a checkpoint holds or what they are added to, so not even a fork changes it."""

    # Which caches of rows stay valid when the setting changes. These two are read only on top-level settings.
    NOT_FOR_ROW_CHECKS = auto()
    """A task's checks of its rows are taken not to depend on the setting."""
    NOT_FOR_PREPARATION = auto()
    """What a task's `prepare` makes of a raw row is taken not to depend on the setting."""

    # For the settings under `data`.
    PER_SOURCE = auto()
    """Each named source of rows may have a value of its own, as in data.train.NAME.encoding."""

    # For the settings under `models.NAME`: what depends on the setting.
    SHAPES_PROMPTS = auto()
    """The setting affects a prompt's tokens or whether they fit, so cached checks of rows' lengths depend on it."""
    SHAPES_REPLIES = auto()
    """The setting affects what the model writes, so the frozen copy of a policy (`NAME@start`) inherits it."""
    SHAPES_EXPORTS = auto()
    """`raylrl export` needs the setting to rebuild the model from a checkpoint."""
    IMPLIES_HOSTING = auto()
    """A config file that gives the setting means raylrl to host the model, so its `path` is no name at a server."""

    # For the settings under `models.NAME`: what happens if one is given to a kind of model that does not read it.
    # The class that declares the field says which kind reads it, and by default a command refuses it for any other.
    HOSTED_ONLY = auto()
    """Only a hosted model reads the setting, although it is declared among those of every model."""
    FOR_ENGINES = auto()
    """The setting only tunes the engines that sample. For a model that has none, a command lists it and goes on."""
    LISTED_IF_UNREAD = auto()
    """Nobody would expect another result from the setting, so a command lists it as unread and goes on."""
    IGNORED_IF_UNREAD = auto()
    """The setting only concerns hardware or a cache, so a command does not mention that it is unread."""


def names_with(trait: Trait, section: type[BaseModel]) -> list[str]:
    """Returns the names of the fields of `section` that have `trait`, in the order of their declaration."""
    return [name for name, field in section.model_fields.items() if trait in field.metadata]


def traits_at(path: Sequence[str], schema: type[BaseModel]) -> set[Trait]:
    """Returns the traits of the setting at `path`, such as ("models", "policy", "lora", "rank"), in `schema`.

    These are the traits of its own field and of the sections around it. A name that `schema` does not declare, such as
    a dictionary's entry or a setting that a task adds, has only the traits of what lies around it.
    """
    field = schema.model_fields.get(path[0])
    if field is None:
        return set()
    traits = {mark for mark in field.metadata if isinstance(mark, Trait)}
    if len(path) == 1:
        return traits

    annotation: Any = field.annotation
    if is_section(annotation):
        return traits | traits_at(path[1:], annotation)

    entry_section = _section_within(annotation)
    if entry_section is None:
        return traits
    # The field holds sections under names that the user chose, as `models` and `data.train` do. Its own traits are
    # those of the whole collection: that `data.train` may move says nothing about a source's weight.
    path_in_entry = path[2:]
    if not path_in_entry:
        return set()
    return traits_at(path_in_entry, entry_section)


def _section_within(annotation: Any) -> type[BaseModel] | None:
    """Returns the section that a type such as `str | dict[str, SourceSettings]` mentions, or None if there is none."""
    for argument in get_args(annotation):
        section: type[BaseModel] | None = argument if is_section(argument) else _section_within(argument)
        if section is not None:
            return section
    return None

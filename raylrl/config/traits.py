"""Traits: what the rest of raylrl must know about a setting, declared on the setting's own field.

    lr: Annotated[NonNegativeFloat, Trait.MAY_CHANGE] = 1e-6

A trait on a field that holds a section (a group of settings, such as `loss`) applies to every setting in that section.
A trait on a field that holds a dictionary applies to each of its entries. A setting with no trait gets the cautious
treatment: it may not change on a resume, and a change to it makes cached rows stale.

A *fork* is a new run that starts from another run's checkpoint. A model is *hosted* if raylrl loads its weights, and
does not call a server for it. A setting is *unread* if the user gave it, and the command has no use for it.

What a setting's *text* stands for, such as a path or a secret, is declared in the same way, with the marks in kinds.py.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, get_args

from pydantic import BaseModel

from raylrl.config.kinds import is_section


class Trait(Enum):
    # What a resume or a fork may change.
    MAY_CHANGE = auto()
    """A resume may give the setting a new value, which then takes effect, as with a new learning rate."""
    CANNOT_TURN_ON = auto()
    """A resume may not raise the setting from 0. For example, a run with kl.coef=0 has kept no reference model."""
    CANNOT_TURN_OFF = auto()
    """A resume may not set the setting to 0, even if `MAY_CHANGE` allows other changes."""
    MAY_MOVE = auto()
    """The setting says where something is, or how to read it, so a resume does not compare the setting's own value.

    For example, the file in `data.train` may be renamed. The resume is still refused if the rows in it have changed.
    """
    FIXED_IN_A_FORK = auto()
    """Not even a fork may change the setting, as it decides the base model or which tensors a checkpoint holds."""

    # Which caches of rows stay valid when the setting changes. These two are read only on top-level settings.
    NOT_FOR_ROW_CHECKS = auto()
    """The setting is left out of the key under which a task's validated rows are cached."""
    NOT_FOR_PREPARATION = auto()
    """The setting is left out of the key for the training rows that a task's `prepare` has made from raw data."""

    # For the settings under `data`.
    PER_SOURCE = auto()
    """Each named source of rows may have a value of its own, as in data.train.NAME.encoding."""

    # For the settings under `models.NAME`: what depends on the setting.
    SHAPES_PROMPTS = auto()
    """The setting affects a prompt's tokens or whether they fit, so cached checks of rows' lengths depend on it."""
    SHAPES_REPLIES = auto()
    """The setting affects what the model writes, so `NAME@start`, a policy's copy from before RL, inherits it."""
    SHAPES_EXPORTS = auto()
    """`raylrl export` needs the setting to rebuild the model from a checkpoint."""
    IMPLIES_HOSTING = auto()
    """A config file that gives the setting expects raylrl to load the model.

    If the command line then gives that model a `url`, the file's `path` is not used as its name at the server.
    """

    # For the settings under `models.NAME`: what happens if one is given to a kind of model that does not read it.
    # A field of `HostedModelSettings` is read by hosted models, and likewise for remote and trained ones. By default, a
    # command stops with an error if the setting is given to another kind of model.
    HOSTED_ONLY = auto()
    """Only a hosted model reads the setting, although `CommonModelSettings` declares it."""
    FOR_ENGINES = auto()
    """The setting only tunes the engines that sample. If the model has none, a command says so and goes on."""
    LISTED_IF_UNREAD = auto()
    """Nobody would expect the setting to change the result, so a command only prints that it is unread."""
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
    # The field holds sections under names that the user chose, as `models` and `data.train` do. The entries do not
    # inherit its traits: a resume may rename the file in `data.train`, but may not change data.train.math.weight.
    path_in_entry = path[2:]  # This skips the field's name and the entry's name.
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

"""Traits: what the rest of raylrl must know about a setting, declared on the setting's own field.

    lr: Annotated[NonNegativeFloat, Trait.RESUME_MAY_CHANGE] = 1e-6

A trait on a field that holds a section (a group of settings, such as `loss`) applies to every setting in that section.
A trait on a field that holds a dictionary applies to each of its entries, unless the entries are sections, as those of
`models` are. Such an entry's settings have only their own traits. A setting with no trait gets the cautious treatment:
it may not change on a resume, and a change to it makes cached rows stale.

A *fork* is a new run that starts from another run's checkpoint. A model is *hosted* if raylrl loads its weights, and
does not call a server for it. A setting is *unused* if the user gave it, and the command has no use for it.

What a setting's *text* stands for, such as a path or a secret, is declared in the same way, with the marks in kinds.py.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, get_args

from pydantic import BaseModel

from raylrl.config.kinds import is_section


class Trait(Enum):
    # What a resume or a fork may change.
    RESUME_MAY_CHANGE = auto()
    """A resume may give the setting a new value, which then takes effect, as with a new learning rate."""
    RESUME_CANNOT_TURN_ON = auto()
    """A resume may not raise the setting from 0. For example, a run with kl.coef=0 has kept no reference model."""
    RESUME_CANNOT_TURN_OFF = auto()
    """A resume may not set the setting to 0, even if `RESUME_MAY_CHANGE` allows other changes."""
    RESUME_CHECKS_CONTENT_ONLY = auto()
    """The setting says where something is, or how to read it, so a resume does not compare the setting's own value.

    For example, the file in `data.train` may be renamed. The resume is still refused if the rows in it have changed.
    """
    FORK_CANNOT_CHANGE = auto()
    """Not even a fork may change the setting, as it decides the base model or which tensors a checkpoint holds."""

    # Which caches of rows stay valid when the setting changes. These two are read only on top-level settings.
    NOT_IN_ROW_CACHE_KEY = auto()
    """The setting is left out of the key under which a task's validated rows are cached."""
    NOT_IN_PREPARATION_KEY = auto()
    """The setting is left out of the key for the training rows that a task's `prepare` has made from raw data."""

    # For the settings under `data`.
    SETTABLE_PER_SOURCE = auto()
    """Each named source of rows may have a value of its own, as in data.train.NAME.encoding."""

    # For the settings under `models.NAME`: what depends on the setting.
    AFFECTS_PROMPTS = auto()
    """The setting affects a prompt's tokens or whether they fit, so cached checks of rows' lengths depend on it."""
    AFFECTS_REPLIES = auto()
    """The setting affects what the model writes, so `NAME@start`, a policy's copy from before RL, inherits it."""
    NEEDED_FOR_EXPORT = auto()
    """`raylrl export` needs the setting to rebuild the model from a checkpoint."""
    IMPLIES_HOSTING = auto()
    """A config file that gives the setting expects raylrl to load the model.

    A model with a `url` is requested from its server under the name in its `path` setting. Suppose that a config file
    sets `path`, and the command line adds a `url`. If the config file also gives a setting with this trait, then that
    `path` named weights to load, so it is dropped and is not sent to the server.
    """

    # For the settings under `models.NAME`: what happens if one is given to a kind of model that does not read it.
    # A field of `HostedModelSettings` is read by hosted models, and likewise for remote and trained ones. By default, a
    # command stops with an error if the setting is given to another kind of model.
    HOSTED_MODELS_ONLY = auto()
    """Only a hosted model reads the setting, although `CommonModelSettings` declares it."""
    ONLY_TUNES_ENGINES = auto()
    """The setting only tunes the engines that sample. If the model has none, a command says so and goes on."""
    WARN_IF_UNUSED = auto()
    """Nobody would expect the setting to change the result, so a command only prints that it is unused."""
    SILENT_IF_UNUSED = auto()
    """The setting only concerns hardware or a cache, so a command does not mention that it is unused."""


def fields_with_trait(trait: Trait, section: type[BaseModel]) -> list[str]:
    """Returns the names of the fields of `section` that have `trait`, in the order of their declaration."""
    return [name for name, field in section.model_fields.items() if trait in field.metadata]


def traits_of_setting(path: Sequence[str], schema: type[BaseModel]) -> set[Trait]:
    """Returns the traits of the setting at `path`, such as ("models", "policy", "lora", "rank"), in `schema`.

    These are the traits of its own field and of the sections around it. A key of a plain dictionary, such as
    `engine_kwargs`, has the dictionary's traits. A setting that a task adds is not in `schema`, and has none.
    """
    field = schema.model_fields.get(path[0])
    if field is None:
        return set()
    traits = {mark for mark in field.metadata if isinstance(mark, Trait)}
    if len(path) == 1:
        return traits

    annotation: Any = field.annotation
    if is_section(annotation):
        return traits | traits_of_setting(path[1:], annotation)

    entry_section = _section_within(annotation)
    if entry_section is None:
        return traits
    # The field holds sections under names that the user chose, as `models` and `data.train` do. Such entries do not
    # inherit its traits: a resume may rename the file in `data.train`, but may not change data.train.math.weight.
    path_in_entry = path[2:]  # This skips the field's name and the entry's name.
    if not path_in_entry:
        return set()
    return traits_of_setting(path_in_entry, entry_section)


def _section_within(annotation: Any) -> type[BaseModel] | None:
    """Returns the section that a type such as `str | dict[str, SourceSettings]` mentions, or None if there is none."""
    for argument in get_args(annotation):
        section: type[BaseModel] | None = argument if is_section(argument) else _section_within(argument)
        if section is not None:
            return section
    return None

"""Decides whether a run may resume, or be forked, under settings that differ from those in its checkpoint.

A *fork* is a new run that starts from another's checkpoint. What may change is declared on each setting's field, as a
`Trait`. Files are compared by their content, so that they may move: a checkpoint's *inputs* hold a digest of each of
the run's files of rows, prompts and parts of models, under the key of the setting that names it, or under a key such as
"tokenizer of models.policy". Settings are compared as nested dictionaries, in the form in which they are stored.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from raylrl.config.data import EVAL, TRAIN
from raylrl.config.secrets import MASK, MASKS, holds_a_mask, without_password
from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, traits_at
from raylrl.errors import UsageError
from raylrl.models.digests import SAMPLED_WEIGHTS, TEMPLATE
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.inputs import OF, TEXT, changed_in_model, content_and_count, has_only_moved, parts_of

# These rules go by a setting's name, so that they hold for the settings that a task adds too.
TIMEOUT_SUFFIX = "_timeout_s"
USER_TABLE_SUFFIXES = ("_kwargs", "extra_body", "labels", "columns", "roles", "deepspeed", "special_tokens")

NAMED_SOURCE = re.compile(r"data\.(train|eval)\.[^.]+")
# The same field of a training source may not change, so this cannot be a trait.
SIZE_OF_AN_EVALUATION_SET = re.compile(r"data\.eval\..+\.max_rows")


class Difference(NamedTuple):
    """A setting whose value has changed."""

    path: tuple[str, ...]
    old: Any
    new: Any

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def traits(self) -> set[Trait]:
        return traits_at(self.path, Settings)

    def __str__(self) -> str:
        return f"{self.key} was {_shown(self.old)}, and is now {_shown(self.new)}"


def allowed_changes(checkpoint: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """Returns a phrase for each setting that a resume changes. Raises if it changes anything that must stay."""
    allowed = []
    refused = []
    for difference in _differences_under((), checkpoint.settings, settings):
        is_compared_by_content = (
            Trait.MAY_MOVE in difference.traits
            or _both_have_a_digest(difference.key, checkpoint.inputs, inputs)
            or has_only_moved(difference.key, difference.old, inputs)
        )
        if is_compared_by_content:
            continue
        if _resume_allows(difference):
            allowed.append(str(difference))
        else:
            refused.append(str(difference))

    refused += _changed_inputs(checkpoint, inputs)
    for name in settings["models"]:
        changed_parts = changed_in_model(name, checkpoint.inputs, inputs)
        if changed_parts:
            refused.append(_describe_changed_model(name, changed_parts))
    if refused:
        raise UsageError(
            f"This output holds a run that cannot resume with these settings: {'; '.join(refused)}. "
            "Give it the settings in its config.yaml, or choose another output, where start_from can fork it."
        )
    return allowed


def _resume_allows(difference: Difference) -> bool:
    traits = difference.traits
    if Trait.CANNOT_TURN_OFF in traits and not difference.new:
        return False
    if Trait.CANNOT_TURN_ON in traits and not difference.old:
        return False
    if Trait.MAY_CHANGE in traits:
        return True
    return difference.key.endswith(TIMEOUT_SUFFIX) or bool(SIZE_OF_AN_EVALUATION_SET.fullmatch(difference.key))


def check_same_models(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """Raises unless a fork with these settings has the policies whose weights the checkpoint `parent` holds.

    A fork may name another chat template. But a template that it inherits must be as it was.
    """
    refused = []
    for difference in _differences_under((), parent.settings, settings):
        if not _fork_allows(difference, parent) and not _both_have_a_digest(difference.key, parent.inputs, inputs):
            refused.append(str(difference))

    for name in parent.policies:
        if name not in settings["models"]:
            refused.append(f"it has no {name}")
            continue
        changed_parts = changed_in_model(name, parent.inputs, inputs)
        parent_template = parent.settings["models"][name].get("chat_template")
        if parent_template != settings["models"][name]["chat_template"]:
            changed_parts = [part for part in changed_parts if part != TEMPLATE]
        if changed_parts:
            refused.append(_describe_changed_model(name, changed_parts))

    if settings["algo"] == "ppo" and parent.settings["algo"] != "ppo":
        refused.append("it has no value head for algo=ppo")
    if refused:
        raise UsageError(
            f"start_from cannot take this checkpoint: {'; '.join(refused)}. Give the model that it was trained with. "
            "To start from its weights alone, give what `raylrl export` makes of it as the model's path."
        )


def _fork_allows(difference: Difference, parent: Checkpoint) -> bool:
    match difference.path:
        case ("models", name, *_) if name not in parent.policies:
            return True  # The fork takes only the policies' weights, so a judge may be any model.
        case _:
            return Trait.FIXED_IN_A_FORK not in difference.traits


def differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key, the old value and the new value of each setting that differs."""
    for difference in _differences_under((), before, now):
        yield difference.key, difference.old, difference.new


def _differences_under(path: tuple[str, ...], before: dict[str, Any], now: dict[str, Any]) -> Iterator[Difference]:
    """Yields the differences between two versions of the dictionary at `path`.

    A setting that only one of them has was added or removed by a release of raylrl, and is no difference. But in a
    table whose entries the user names, such as `models` or `engine_kwargs`, a new or missing entry is one.
    """
    key = ".".join(path)
    is_user_table = key == "models" or key.endswith(USER_TABLE_SUFFIXES) or bool(NAMED_SOURCE.fullmatch(key))
    for name in before | now:
        is_in_both = name in before and name in now
        if not is_in_both and not is_user_table:
            continue
        inner_path = (*path, str(name))
        old = before.get(name)
        new = now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences_under(inner_path, old, new)
        elif not _is_same(old, new):
            yield Difference(inner_path, old, new)


def _is_same(old: Any, new: Any) -> bool:
    """Returns whether two stored values are equal, as far as the masks in place of their secrets let us tell.

    Each release has masked by rules of its own, so one of the two may be masked where the other is not.
    """
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return False
        return all(_is_same(old_item, new_item) for old_item, new_item in zip(old, new, strict=True))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if old in MASKS or (new == MASK and old is not None):
        return True
    if holds_a_mask(old) or holds_a_mask(new):
        return without_password(str(old)) == without_password(str(new))
    return bool(old == new)


def _both_have_a_digest(key: str, old_inputs: dict[str, str], new_inputs: dict[str, str]) -> bool:
    """Returns whether what the setting `key` names can be compared by its content, wherever it lies."""
    if key in old_inputs and key in new_inputs:
        return True
    section, _, setting = key.rpartition(".")
    if setting == "path":  # A model's digests are stored as parts of "models.NAME".
        return SAMPLED_WEIGHTS in parts_of(section, old_inputs) and SAMPLED_WEIGHTS in parts_of(section, new_inputs)
    return TEXT in parts_of(key, old_inputs) and TEXT in parts_of(key, new_inputs)


def _changed_inputs(checkpoint: Checkpoint, new_inputs: dict[str, str]) -> Iterator[str]:
    """Yields a phrase for the task, and for each source of rows and each prompt, that is not as it was."""
    old_inputs = checkpoint.inputs
    for key in old_inputs | new_inputs:
        old_digest = old_inputs.get(key, "")
        new_digest = new_inputs.get(key, "")
        if checkpoint.state.is_from_earlier_release and key.startswith((TRAIN, EVAL)):
            # A source's digest ends in its number of valid rows, and releases differ in which rows are valid.
            old_digest, _ = content_and_count(old_digest)
            new_digest, _ = content_and_count(new_digest)
        if old_digest == new_digest or key.startswith("models."):  # The caller compares the models.
            continue
        if key == "task":
            yield f"task was {old_inputs[key]}"
            continue
        part, _, setting = key.rpartition(OF)  # A key without " of " is a setting's own, and has no part.
        is_prompt_of_a_source = part == TEXT and key in old_inputs
        if not part or is_prompt_of_a_source:
            yield f"{setting} does not give what it gave before"


def _describe_changed_model(name: str, changed_parts: list[str]) -> str:
    return f"models.{name}.path does not give the {' and the '.join(changed_parts)} that the run had"


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, dict):
        return "set"
    return str(value)

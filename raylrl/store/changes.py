"""Decides whether a run may resume, or be forked, under settings that differ from those in its checkpoint.

A *fork* is a new run that starts from another run's checkpoint. Each setting's field is annotated with `Trait` flags,
which say whether a resume or a fork may change the setting. Settings are compared as nested dictionaries, in the form
in which they are stored.

Files are compared by their content, so that the user may move them. For that, a checkpoint stores the run's *inputs*: a
digest of each source of rows (a file, folder or data set), of each prompt, and of each part of each model. An input's
key is either a setting, such as "data.train", or "PART of SETTING", such as "tokenizer of models.policy".
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.config.secrets import SECRET_MASK, SECRET_MASKS, holds_a_mask, mask_url_secrets
from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, traits_of_setting
from raylrl.errors import UsageError
from raylrl.models.digests import SAMPLED_WEIGHTS_PART, TEMPLATE_PART
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.inputs import (
    PART_SEPARATOR,
    TEXT_PART,
    changed_model_parts,
    digests_by_part_of,
    hash_and_valid_count,
    names_same_code,
)

# These rules go by a setting's name, so that they hold for the settings that a task adds too.
TIMEOUT_SUFFIX = "_timeout_s"
USER_TABLE_SUFFIXES = ("_kwargs", "extra_body", "labels", "columns", "roles", "deepspeed", "special_tokens")
"""The endings of the settings that are user tables: dictionaries whose keys the user chooses."""

NAMED_SOURCE = re.compile(r"data\.(train|eval)\.[^.]+")
"""The settings of one named source of rows, such as `data.train.math`."""
# A resume may change this setting. That cannot be a trait, because training sources share the field `max_rows`, and
# a resume may not change theirs.
SIZE_OF_AN_EVALUATION_SET = re.compile(r"data\.eval\..+\.max_rows")


class Difference(NamedTuple):
    """A setting whose value has changed."""

    path: tuple[str, ...]
    """The names that lead to the setting, such as ("kl", "coef")."""
    old: Any
    new: Any

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def traits(self) -> set[Trait]:
        return traits_of_setting(self.path, Settings)

    def __str__(self) -> str:
        return f"{self.key} was {_value_for_message(self.old)}, and is now {_value_for_message(self.new)}"


def check_resume_changes(checkpoint: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """Returns a phrase for each setting that a resume changes. Raises if it changes anything that must stay."""
    allowed = []
    refused = []
    for difference in _differences_under((), checkpoint.settings, settings):
        # A setting with this trait only says where a file is, or how to read it. `names_same_code` is true if a setting
        # such as `./file.py:function` has changed only in its folders. The code in that file is free to change.
        is_compared_by_content = (
            Trait.RESUME_CHECKS_CONTENT_ONLY in difference.traits
            or _both_have_a_digest(difference.key, checkpoint.inputs, inputs)
            or names_same_code(difference.key, difference.old, inputs)
        )
        if is_compared_by_content:  # The digests are compared after this loop.
            continue
        if _resume_allows(difference):
            allowed.append(str(difference))
        else:
            refused.append(str(difference))

    refused += _changed_inputs(checkpoint, inputs)
    for name in settings["models"]:
        changed_parts = changed_model_parts(name, checkpoint.inputs, inputs)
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
    if Trait.RESUME_CANNOT_TURN_OFF in traits and not difference.new:
        return False
    if Trait.RESUME_CANNOT_TURN_ON in traits and not difference.old:
        return False
    if Trait.RESUME_MAY_CHANGE in traits:
        return True
    return difference.key.endswith(TIMEOUT_SUFFIX) or bool(SIZE_OF_AN_EVALUATION_SET.fullmatch(difference.key))


def check_same_models(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """Raises unless a fork with these settings uses the same policy models as the checkpoint `parent` was trained with.

    A fork may set `chat_template` to another value. If it keeps the parent's value, the template must be unchanged.
    """
    refused = []
    for difference in _differences_under((), parent.settings, settings):
        if not _fork_allows(difference, parent) and not _both_have_a_digest(difference.key, parent.inputs, inputs):
            refused.append(str(difference))

    for name in parent.policies:
        if name not in settings["models"]:
            refused.append(f"it has no {name}")
            continue
        changed_parts = changed_model_parts(name, parent.inputs, inputs)
        parent_template = parent.settings["models"][name].get("chat_template")
        if parent_template != settings["models"][name]["chat_template"]:
            changed_parts = [part for part in changed_parts if part != TEMPLATE_PART]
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
            return Trait.FORK_CANNOT_CHANGE not in difference.traits


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key, the old value and the new value of each setting that differs."""
    for difference in _differences_under((), before, now):
        yield difference.key, difference.old, difference.new


def _differences_under(path: tuple[str, ...], before: dict[str, Any], now: dict[str, Any]) -> Iterator[Difference]:
    """Yields the differences between two versions of the dictionary at `path`.

    A setting that only one version has was added or removed by a release of raylrl, and does not count. But in a user
    table, such as `models` or `engine_kwargs`, a new or missing entry does count as a difference.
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
    """Returns whether two stored values are equal, as far as can be told when their secrets are masked, as by "***".

    Releases differ in what they mask, so one value may be masked where the other is not.
    """
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return False
        return all(_is_same(old_item, new_item) for old_item, new_item in zip(old, new, strict=True))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    # `SECRET_MASK` is "***". `SECRET_MASKS` also has the ten stars that pydantic writes for a secret.
    if old in SECRET_MASKS or (new == SECRET_MASK and old is not None):  # A wholly masked value cannot be compared.
        return True
    if holds_a_mask(old) or holds_a_mask(new):
        return mask_url_secrets(str(old)) == mask_url_secrets(str(new))
    return bool(old == new)


def _both_have_a_digest(key: str, old_inputs: dict[str, str], new_inputs: dict[str, str]) -> bool:
    """Returns whether both sets of inputs have a digest of the rows, prompt or model that the setting `key` names."""
    if key in old_inputs and key in new_inputs:
        return True
    section, _, setting = key.rpartition(".")
    if setting == "path":  # A model's digests are stored as parts of "models.NAME".
        # The digest of this part covers small samples of the weight files.
        return SAMPLED_WEIGHTS_PART in digests_by_part_of(
            section, old_inputs
        ) and SAMPLED_WEIGHTS_PART in digests_by_part_of(section, new_inputs)
    # The digest of a prompt that one source has of its own is stored as "text of SETTING".
    return TEXT_PART in digests_by_part_of(key, old_inputs) and TEXT_PART in digests_by_part_of(key, new_inputs)


def _changed_inputs(checkpoint: Checkpoint, new_inputs: dict[str, str]) -> Iterator[str]:
    """Yields a phrase for the task, and for each source of rows and each prompt, that is not as it was."""
    old_inputs = checkpoint.inputs
    for key in old_inputs | new_inputs:
        old_digest = old_inputs.get(key, "")
        new_digest = new_inputs.get(key, "")
        if checkpoint.state.is_from_earlier_release and key.startswith((DATA_TRAIN_KEY, DATA_EVAL_KEY)):
            # A source's digest ends in its number of valid rows, and releases differ in which rows are valid.
            old_digest, _ = hash_and_valid_count(old_digest)
            new_digest, _ = hash_and_valid_count(new_digest)
        if old_digest == new_digest or key.startswith("models."):  # The caller compares the models.
            continue
        if key == "task":  # This input is the task's name, and not a digest.
            yield f"task was {old_inputs[key]}"
            continue
        # This splits "PART of SETTING". For a key that is only a setting, `part` is empty.
        part, _, setting = key.rpartition(PART_SEPARATOR)
        is_prompt_of_a_source = part == TEXT_PART and key in old_inputs
        if not part or is_prompt_of_a_source:
            yield f"{setting} does not give what it gave before"


def _describe_changed_model(name: str, changed_parts: list[str]) -> str:
    return f"models.{name}.path does not give the {' and the '.join(changed_parts)} that the run had"


def _value_for_message(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, dict):
        return "set"
    return str(value)

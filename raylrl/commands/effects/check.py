"""Stops a command if the user gave a setting that would have no effect, or lists such a setting if it is harmless.

The other files in this folder yield *rules*. A rule is an `Unread`: some `keys` that the command will not read, a
`refusal` that says why, and the `causes`, which are the settings that make it so. If the user deliberately gave one of
the keys, the command stops with the refusal. If the rule has no refusal, the key is only listed.

Only the command's own config file and its *words*, the `key=value` arguments on the command line, are checked. A
default, or a setting that an earlier run stored, is never refused. One config often serves several stages and commands,
so a key that plainly belongs to another of them is only listed.

A *job* is a task with its settings, and a `Usage` is a job with its command and what the user gave. A *profile* is the
set of defaults for one size of hardware. A *table* is a setting that holds a dictionary, such as `engine_kwargs`. A
key's *path* is its parts, such as ("kl", "coef"). The *earlier run* is the one that the command resumes, starts from or
scores again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from raylrl.commands.effects.command_rules import command_rules, with_user_sampling_for_eval
from raylrl.commands.effects.model_rules import model_rules
from raylrl.commands.effects.row_rules import row_rules
from raylrl.commands.effects.task_defaults import check_task_defaults
from raylrl.commands.effects.task_rules import task_rules
from raylrl.commands.effects.training_rules import training_rules
from raylrl.commands.effects.usage import Usage, is_key_under
from raylrl.commands.effects.words import describe_replaced_words
from raylrl.config.given import ABSENT, value_at
from raylrl.config.overrides import SettingsTree
from raylrl.config.resolve import GPUS_NEEDED_BY_PROFILE, merge_over_defaults
from raylrl.config.secrets import SECRET_MASK
from raylrl.console import say
from raylrl.errors import UsageError
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread


def check_settings_take_effect(job: Job, command: str) -> Job:
    """Raises if the user gave a setting that would have no effect, and prints a note on any harmless ones.

    Returns the job to carry out, which differs from `job` only in the sampling settings of `raylrl eval`.
    """
    job = with_user_sampling_for_eval(Usage(job, command))
    usage = Usage(job, command)
    keys_to_list = []
    if not usage.given.is_resume:  # A run that has begun is not stopped for its task's defaults or its words.
        check_task_defaults(job)
        keys_to_list += describe_replaced_words(job.command_line_words)

    deliberate_keys = _deliberate_keys(usage)
    refusals_by_key: dict[str, str] = {}
    for rule in _rules(usage):
        for key in deliberate_keys:
            if not is_key_under(key, rule.keys):
                continue
            if rule.refusal and not _is_switched_off_on_purpose(key, rule, usage):
                refusals_by_key.setdefault(key, rule.refusal)
            elif key not in keys_to_list:
                keys_to_list.append(key)
    if refusals_by_key:
        raise UsageError(_error_message(refusals_by_key))
    if keys_to_list:
        say(f"These settings are not read here: {', '.join(keys_to_list)}.")
    return job


def _rules(usage: Usage) -> Iterator[Unread]:
    yield from command_rules(usage)
    yield from model_rules(usage)
    yield from task_rules(usage)
    yield from row_rules(usage)
    if usage.is_run_or_check:
        yield from training_rules(usage)


def _is_switched_off_on_purpose(key: str, rule: Unread, usage: Usage) -> bool:
    """Returns whether the user has switched `key` off on purpose, by way of one of the rule's causes."""
    given = usage.given.merge_file_and_words()
    for cause in rule.causes:
        if value_at(given, cause.split(".")) in (0, "0"):  # As in a sweep over kl.coef that includes 0.
            return True
    # The key comes from the file and the cause from the command line, as with ppo.lam in `config=ppo.yaml algo=grpo`.
    return usage.user_gave_as_word(*rule.causes) and not usage.user_gave_as_word(key)


def _error_message(refusals_by_key: dict[str, str]) -> str:
    """Returns a line for each distinct refusal, which names all the keys that it applies to."""
    keys_by_refusal: dict[str, list[str]] = {}
    for key, refusal in refusals_by_key.items():
        keys_by_refusal.setdefault(refusal, []).append(key)
    lines = []
    for refusal, keys in keys_by_refusal.items():
        lines.append(f"{', '.join(keys)} would have no effect: {refusal}")
    return "\n".join(lines)


def _deliberate_keys(usage: Usage) -> list[str]:
    """Returns the keys that the user gave with a value from which they would expect an effect."""
    # The file may be a run's config.yaml, which spells out the defaults of that run's profile. A word may have chosen
    # another profile, so the defaults of both count as defaults. Every known profile is in `GPUS_NEEDED_BY_PROFILE`.
    named_profiles = {usage.job.settings.profile, str(usage.given.from_file.get("profile"))}
    default_trees = [
        _run_defaults(usage.job, profile) for profile in named_profiles if profile in GPUS_NEEDED_BY_PROFILE
    ]
    return [key for key, path in usage.given_paths.items() if _is_deliberate(usage, path, default_trees)]


def _run_defaults(job: Job, profile: str) -> SettingsTree:
    """Returns the defaults that the profile, the job's algorithm and its task give a run."""
    return merge_over_defaults(
        profile,
        task_layer=job.task.defaults(profile),
        user={"algo": job.settings.algo},
        command="run",
        policies=job.task.policies,
        frozen_models=list(job.settings.models),
    )


def _is_deliberate(usage: Usage, path: Sequence[str], default_trees: list[SettingsTree]) -> bool:
    """Returns whether the user would expect an effect from the value at `path`.

    They expect none from a value that is unset, is 0 or false, is a default, or is what the earlier run stored. Most
    values in a run's config.yaml are like that.
    """
    value, field_default = _value_and_field_default(usage.job.settings, path)
    if value is None or value == field_default:
        return False
    is_a_field = field_default is not ABSENT  # In a table such as engine_kwargs, even 0 and false are deliberate.
    if is_a_field and not value:
        return False
    is_default = any(value == value_at(tree, path) for tree in default_trees)
    # A table that a word sets to {} keeps its default entries, although the user meant to clear them.
    was_emptied = value_at(usage.given.from_command_line, path) == {}
    if is_default and not was_emptied:
        return False
    stored_value = value_at(usage.given.earlier_run_settings, path)
    is_stored_masked = SECRET_MASK in str(stored_value)  # A secret is stored masked, so it may well be the same value.
    return value != stored_value and not is_stored_masked


def _value_and_field_default(settings: BaseModel, path: Sequence[str]) -> tuple[Any, Any]:
    """Returns the checked value at `path` and its field's default, both as JSON values.

    An entry of a table, such as one of engine_kwargs, has no field, and its default is `ABSENT`.
    """
    value: Any = settings
    default: Any = ABSENT
    for name in path:
        if isinstance(value, BaseModel):
            field = type(value).model_fields.get(name)
            default = field.default if field else ABSENT
            value = getattr(value, name, None)
        else:
            default = ABSENT
            value = value_at(value, [name])
    if default is not ABSENT:
        default = to_jsonable_python(default, serialize_unknown=True)
    return to_jsonable_python(value, serialize_unknown=True), default

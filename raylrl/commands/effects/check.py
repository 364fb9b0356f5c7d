"""Refuses a setting that has no effect where its user would expect one, and lists the other settings that are not read.

The other files in this folder yield *rules*. A rule is an `Unread`: some `keys` that the command will not read, a
`refusal` that says why, and the `causes`, which are the settings that make it so. If the user deliberately gave one of
the keys, the command stops with the refusal. If the rule has no refusal, the key is only listed.

Only the command's own config file and `key=value` words are judged, and never a default or what an earlier run stored.
One config often serves several stages and commands, so a key that plainly belongs to another of them is only listed.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from raylrl.commands.effects.command_rules import command_rules, with_given_sampling
from raylrl.commands.effects.model_rules import model_rules
from raylrl.commands.effects.row_rules import row_rules
from raylrl.commands.effects.task_defaults import check_task_defaults
from raylrl.commands.effects.task_rules import task_rules
from raylrl.commands.effects.training_rules import training_rules
from raylrl.commands.effects.usage import Usage, is_under
from raylrl.commands.effects.words import replaced_words
from raylrl.config.given import ABSENT, value_at
from raylrl.config.overrides import Tree
from raylrl.config.resolve import GPUS_NEEDED, layered
from raylrl.config.secrets import MASK
from raylrl.console import say
from raylrl.errors import UsageError
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread


def in_effect(job: Job, command: str) -> Job:
    """Returns the job that the command should carry out. Raises if its user would be misled about any setting."""
    job = with_given_sampling(Usage(job, command))
    usage = Usage(job, command)
    listed = []
    if not usage.given.resumes:  # A stored run goes on with the words and the task that it began with.
        check_task_defaults(job)
        listed += replaced_words(job.words)

    deliberate_keys = _deliberate_keys(usage)
    refusals_by_key: dict[str, str] = {}
    for rule in _rules(usage):
        for key in deliberate_keys:
            if not is_under(key, rule.keys):
                continue
            if rule.refusal and not _is_switched_off_on_purpose(key, rule, usage):
                refusals_by_key.setdefault(key, rule.refusal)
            elif key not in listed:
                listed.append(key)
    if refusals_by_key:
        raise UsageError(_error_message(refusals_by_key))
    if listed:
        say(f"These settings are not read here: {', '.join(listed)}.")
    return job


def _rules(usage: Usage) -> Iterator[Unread]:
    yield from command_rules(usage)
    yield from model_rules(usage)
    yield from task_rules(usage)
    yield from row_rules(usage)
    if usage.trains:
        yield from training_rules(usage)


def _is_switched_off_on_purpose(key: str, rule: Unread, usage: Usage) -> bool:
    """Returns whether the user has knowingly done what makes `key` unread, so that refusing it would only annoy."""
    given = usage.given.combined()
    for cause in rule.causes:
        if value_at(given, cause.split(".")) in (0, "0"):  # As in a sweep over kl.coef that includes 0.
            return True
    # A word overrides the file that has the key, as in `config=ppo.yaml algo=grpo`.
    return usage.typed(*rule.causes) and not usage.typed(key)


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
    """Returns the keys that the user gave with a value that asks for something."""
    # A run's config.yaml holds the defaults of its own profile, and a word may choose another profile.
    named_profiles = {usage.job.settings.profile, str(usage.given.from_file.get("profile"))}
    default_trees = [_run_defaults(usage.job, profile) for profile in named_profiles if profile in GPUS_NEEDED]
    return [key for key, path in usage.given_paths.items() if _is_deliberate(usage, path, default_trees)]


def _run_defaults(job: Job, profile: str) -> Tree:
    """Returns the defaults that the profile, the job's algorithm and its task give a run."""
    return layered(
        profile,
        task_layer=job.task.defaults(profile),
        user={"algo": job.settings.algo},
        command="run",
        policies=job.task.policies,
        others=list(job.settings.models),
    )


def _is_deliberate(usage: Usage, path: Sequence[str], default_trees: list[Tree]) -> bool:
    """Returns whether the value at `path` asks for something.

    A value asks for nothing if it is unset, off, a default or already stored, as most values in a config.yaml are.
    """
    value, field_default = _value_and_field_default(usage.job.settings, path)
    if value is None or value == field_default:
        return False
    is_a_field = field_default is not ABSENT  # In a table such as engine_kwargs, 0 and false do ask for something.
    if is_a_field and not value:
        return False
    is_default = any(value == value_at(tree, path) for tree in default_trees)
    # A table that a word sets to {} keeps its default entries, although the user meant to clear them.
    was_emptied = value_at(usage.given.from_words, path) == {}
    if is_default and not was_emptied:
        return False
    stored_value = value_at(usage.given.stored, path)
    return value != stored_value and MASK not in str(stored_value)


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

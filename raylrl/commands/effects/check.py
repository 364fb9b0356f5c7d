"""Refuses a setting that has no effect where its user would expect one, and lists the other unread ones.

Only the command's own file and words are judged, and never a default or what an earlier run stored. One config or one
list of words often serves several stages and commands, so a key that plainly belongs to another is only listed.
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
    """The job to carry out. Raises if its user would be misled about any setting."""
    job = with_given_sampling(Usage(job, command))
    usage = Usage(job, command)
    unread = []
    if not usage.given.resumes:  # A stored run goes on with the words and the task that it began with.
        check_task_defaults(job)
        unread += replaced_words(job.words)

    # A config.yaml holds the defaults of its own profile, and a word may choose another.
    profiles = {job.settings.profile, str(usage.given.from_file.get("profile"))} & GPUS_NEEDED.keys()
    defaults = [_defaults(job, profile) for profile in profiles]
    deliberate = [key for key, path in usage.paths.items() if _is_deliberate(usage, path, defaults)]
    refused: dict[str, str] = {}
    for rule in _rules(usage):
        for key in deliberate:
            if not is_under(key, rule.keys):
                continue
            is_switched_off = _is_set_to_zero(usage, rule.causes) or (
                usage.typed(*rule.causes) and not usage.typed(key)
            )
            if rule.refusal and not is_switched_off:
                refused.setdefault(key, rule.refusal)
            elif key not in unread:
                unread.append(key)
    if refused:
        raise UsageError(_described(refused))
    if unread:
        say(f"These settings are not read here: {', '.join(unread)}.")
    return job


def _rules(usage: Usage) -> Iterator[Unread]:
    yield from command_rules(usage)
    yield from model_rules(usage)
    yield from task_rules(usage)
    yield from row_rules(usage)
    if usage.trains:
        yield from training_rules(usage)


def _is_set_to_zero(usage: Usage, keys: Sequence[str]) -> bool:
    """Whether the user has switched any of these off, as in a sweep over kl.coef that includes 0."""
    given = usage.given.combined()
    return any(value_at(given, key.split(".")) in (0, "0") for key in keys)


def _described(refused: dict[str, str]) -> str:
    keys_by_refusal: dict[str, list[str]] = {}
    for key, refusal in refused.items():
        keys_by_refusal.setdefault(refusal, []).append(key)
    lines = []
    for refusal, keys in keys_by_refusal.items():
        lines.append(f"{', '.join(keys)} would have no effect: {refusal}")
    return "\n".join(lines)


def _defaults(job: Job, profile: str) -> Tree:
    """What a profile, the algorithm and the task give a run."""
    settings, task = job.settings, job.task
    task_defaults = task.defaults(profile)
    algo = {"algo": settings.algo}
    return layered(profile, task_defaults, algo, "run", policies=task.policies, others=list(settings.models))


def _is_deliberate(usage: Usage, path: Sequence[str], defaults: list[Tree]) -> bool:
    """A value that is unset, off, the default or already stored asks for nothing, as with most of a config.yaml."""
    value, declared_default = _resolved(usage.job.settings, path)
    if value is None or value == declared_default:
        return False
    if declared_default is not ABSENT and not value:
        return False
    is_default = any(value == value_at(tree, path) for tree in defaults)
    is_emptied = value_at(usage.given.from_words, path) == {}  # It keeps its default entries.
    if is_default and not is_emptied:
        return False
    stored = value_at(usage.given.stored, path)
    return value != stored and MASK not in str(stored)


def _resolved(settings: BaseModel, path: Sequence[str]) -> tuple[Any, Any]:
    """The checked value at `path`, and its field's default, as JSON has them. An entry of a table has no default."""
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

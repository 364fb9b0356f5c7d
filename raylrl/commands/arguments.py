"""A command's words, resolved into a job."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from raylrl.config.models import MODEL_OPTIONS_OF_0_1_0, START
from raylrl.config.overrides import Tree, check_keys, merge, parse_words, read_yaml, split_words
from raylrl.config.resolve import (
    GPUS_NEEDED,
    SOURCES,
    describe_fault,
    largest_profile,
    layered,
    named_profile,
    overlay,
    pinned_models,
    resolve,
)
from raylrl.config.section import Section
from raylrl.config.settings import ClusterSettings, Settings
from raylrl.errors import UsageError
from raylrl.filesystem import is_url
from raylrl.store.folder import stored_settings
from raylrl.tasks.api import Task
from raylrl.tasks.job import Job
from raylrl.tasks.loading import TaskCode, TaskSpec, read_prompts, task_names
from raylrl.tasks.user_code import UserFunction

READ_OPTIONS_OF_0_1_0 = {
    "typed_cells": True,
    "skip_totals": False,
    "revisions": {},
}  # A run of 0.1.0 read its rows so, and stored none of these.
HARDWARE_WORDS = ("gpus", "gpus_per_node", "gpu_memory_gb", "host_memory_gb")  # Short for cluster.gpus, and so on.


@dataclass(frozen=True)
class TaskArguments:
    """A task, and the user's own settings for it, whose keys are checked."""

    code: TaskCode
    task_type: type[Task]
    asked: Tree

    @staticmethod
    def read(arguments: Sequence[str]) -> "TaskArguments":
        words = split_words(arguments)
        from_file = read_yaml(words.pop("config")) if "config" in words else {}
        name = words.get("task") or from_file.get("task")
        if not name:
            _parsed(words, Settings)
            raise UsageError(f"Name a task: task=NAME ({', '.join(task_names())}) or task=./mine.py.")
        code = TaskCode.find(str(name))
        task_type = code.load()
        check_keys(from_file, task_type.settings_type)
        asked = overlay(from_file, _parsed(words, task_type.settings_type))
        return TaskArguments(code, task_type, _with_absolute_paths(asked))

    def layered(self, profile: str, command: str) -> Tree:
        """Over the profile's and the task's defaults. The values are yet to be checked."""
        task = self.task_type
        others = (*task.judges, *task.scorers)
        return layered(profile, task.defaults(profile), self.asked, command, policies=task.policies, others=others)

    def settings(self, profile: str, command: str) -> Settings:
        return resolve(self.task_type.settings_type, self.layered(profile, command), self.task_type.policies)

    def check_under_any_profile(self, command: str) -> None:
        faults = []
        for profile in reversed(GPUS_NEEDED):
            try:
                self.settings(profile, command)
                return
            except UsageError as error:
                faults.append(error)
        if len(set(map(str, faults))) == 1:
            raise faults[0]


def load_job(arguments: Sequence[str], count_gpus: Callable[[], float], command: str = "run") -> Job:
    """`count_gpus` is called only if nothing else chooses the profile. It may be slow, so mistakes are shown first."""
    given = TaskArguments.read(arguments)
    user, output = given.asked, given.asked.get("output")
    resumed = stored_settings(output) if command in ("run", "check") and isinstance(output, str) and output else {}
    if not (profile := named_profile(user.get("profile") or resumed.get("profile"))):
        given.check_under_any_profile(command)
        cluster = user.get("cluster")
        declared = cluster.get("gpus") if isinstance(cluster, dict) else None
        profile = largest_profile(declared if isinstance(declared, int) else count_gpus())
    settings = given.settings(profile, command)
    if resumed:
        kept = _kept_settings(resumed, settings, user)
        settings = replace(given, asked=merge(kept, user)).settings(profile, command)
    functions = {it: UserFunction.find(it, key) for it, key in settings.named_functions().items()}
    spec = TaskSpec(given.code, settings.model_dump(), read_prompts(given.task_type, settings.prompts), functions)
    return Job(spec.build(), spec, user, arguments, pinned_models(given.task_type.defaults(profile), user, command))


def _parsed(words: dict[str, str], schema: type[Settings]) -> Tree:
    short = set(HARDWARE_WORDS) - schema.model_fields.keys()  # A task's own setting keeps its name.
    return parse_words({f"cluster.{key}" if key in short else key: it for key, it in words.items()}, schema)


def _kept_settings(stored: Tree, settings: Settings, user: Tree) -> Tree:
    """A resumed run keeps how its rows were read, which tensors it trains, and its hub commits.

    It also keeps its models and contexts under a GPU profile, as those follow what fits a card, release by release.
    """
    data = READ_OPTIONS_OF_0_1_0 | stored.get("data", {})
    models = {}
    for name, before in stored.get("models", {}).items():
        is_named = any(map(user.get("models", {}).get(name, {}).get, SOURCES))
        was_hosted = before.get("path") and not (before.get("url") or before.get("alias"))
        if was_hosted and name in settings.models and settings.models[name].is_hosted:
            models[name] = {"revisions": before.get("revisions", {})}
            models[name] |= {key: before.get(key, it) for key, it in MODEL_OPTIONS_OF_0_1_0.items()}
            if settings.profile != "cpu" and not name.endswith(START):  # A policy's start follows that policy.
                keys = ("max_model_len",) if is_named else ("max_model_len", "path")
                models[name] |= {key: before.get(key) for key in keys}
    return {"data": {key: data[key] for key in READ_OPTIONS_OF_0_1_0}, "models": models}


def _with_absolute_paths(user: Tree) -> Tree:
    """Actors do not share the driver's working directory."""
    if isinstance(user.get("verdicts"), str):
        if is_url(user["verdicts"]):
            raise UsageError("verdicts must be a folder on the driver's node, and no URL.")
        user["verdicts"] = str(Path(user["verdicts"]).expanduser().resolve())
    models = user.get("models")
    for model in models.values() if isinstance(models, dict) else ():
        for key in ("path", "adapter", "chat_template") if isinstance(model, dict) and not model.get("url") else ():
            if isinstance(model.get(key), str) and os.path.exists(model[key]):  # noqa: PTH110 (any text may be here)
                model[key] = str(Path(model[key]).resolve())
    return user


class CheckOptions(Section):
    """The words that only `raylrl check` takes. They are no settings of a run."""

    smoke: bool = False
    plan: str | None = None

    def is_for_elsewhere(self, cluster: ClusterSettings) -> bool:
        """Whether the GPUs are only described, and need not be here."""
        return cluster.describes_gpus and not self.smoke


def take_options(words: Sequence[str]) -> tuple[CheckOptions, list[str]]:
    """The options, and the other words."""
    pairs = [("smoke=true" if word == "--smoke" else word).removeprefix("--").partition("=") for word in words]
    try:
        options = CheckOptions.model_validate({key: it for key, _, it in pairs if key in CheckOptions.model_fields})
    except ValidationError as error:
        raise UsageError(describe_fault(error.errors()[0])) from None
    return options, [
        word for word, (key, _, _) in zip(words, pairs, strict=True) if key not in CheckOptions.model_fields
    ]

"""A command's words, resolved into a task and its settings."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raylrl.config.models import START
from raylrl.config.overrides import Tree, check_keys, merge, parse_words, read_yaml, split_words
from raylrl.config.resolve import (
    GPUS_NEEDED,
    SOURCES,
    largest_profile,
    layered,
    named_profile,
    overlay,
    pinned_models,
    resolve,
)
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.models.chat import Chat
from raylrl.report.folder import stored_settings
from raylrl.storage import is_url
from raylrl.tasks.api import Task
from raylrl.tasks.loading import TaskCode, TaskSpec, read_prompts, task_names
from raylrl.user_code import UserFunction

READING_OF_0_1_0 = {"typed_cells": True, "skip_totals": False, "revisions": {}}  # It stored none of these.
HARDWARE_WORDS = ("gpus", "gpus_per_node", "gpu_memory_gb", "host_memory_gb")  # Short for cluster.gpus, and so on.


@dataclass
class Job:
    task: Task
    spec: TaskSpec
    asked: Tree = field(default_factory=dict)
    """The user's own settings, from the file and the words."""
    words: Sequence[str] = ()
    pinned: Tree = field(default_factory=dict)
    """By model, the settings that the user or the task gave, and that a plan must therefore keep."""
    _chats: dict[str, Chat] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.task.settings

    def chat(self, name: str) -> Chat:
        if name not in self._chats:
            self._chats[name] = Chat(name, self.settings.models[name])
        return self._chats[name]

    def function(self, reference: str | None) -> UserFunction | None:
        return self.spec.functions[reference] if reference else None

    def adopt_chats(self, chats: dict[str, Chat]) -> None:
        """From another process. To load one here would import torch."""
        self._chats |= chats

    def with_model(self, name: str, **changes: object) -> "Job":
        """The job with other weights for one model, such as those that a stage has trained."""
        return self.changed({"models": {name: changes}})

    def keeping_verdicts_in(self, run_folder: Path) -> "Job":
        return self.changed({"verdicts": self.settings.verdicts or str(run_folder / "verdicts")})

    def changed(self, changes: Tree) -> "Job":
        spec = replace(self.spec, settings=merge(self.spec.settings, changes))
        return Job(spec.build(), spec, self.asked, self.words, self.pinned, self._chats)

    def api_keys(self) -> dict[str, str]:
        """Each remote model's key. They are read here, and go only to the actor that makes the calls."""
        keys = {}
        for name, model in self.settings.models.items():
            if model.url and model.api_key_env:
                keys[name] = os.environ.get(model.api_key_env, "").strip()
                if not keys[name]:
                    # The value is not shown, in case it is the key itself.
                    raise UsageError(f"models.{name}.api_key_env must name an environment variable that is set.")
        return keys


@dataclass(frozen=True)
class Choices:
    """A task, and the user's own settings for it, whose keys are checked."""

    code: TaskCode
    task_type: type[Task]
    asked: Tree

    @staticmethod
    def read(arguments: Sequence[str]) -> "Choices":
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
        return Choices(code, task_type, _with_absolute_paths(asked))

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
    choices = Choices.read(arguments)
    user, output = choices.asked, choices.asked.get("output")
    resumed = stored_settings(output) if command in ("run", "check") and isinstance(output, str) and output else {}
    if not (profile := named_profile(user.get("profile") or resumed.get("profile"))):
        choices.check_under_any_profile(command)
        cluster = user.get("cluster")
        declared = cluster.get("gpus") if isinstance(cluster, dict) else None
        profile = largest_profile(declared if isinstance(declared, int) else count_gpus())
    settings = choices.settings(profile, command)
    if resumed:
        kept = _kept_settings(resumed, settings, user)
        settings = replace(choices, asked=merge(kept, user)).settings(profile, command)
    functions = {it: UserFunction.find(it, key) for it, key in settings.named_functions().items()}
    spec = TaskSpec(choices.code, settings.model_dump(), read_prompts(choices.task_type, settings.prompts), functions)
    return Job(spec.build(), spec, user, arguments, pinned_models(choices.task_type.defaults(profile), user, command))


def _parsed(words: dict[str, str], schema: type[Settings]) -> Tree:
    short = set(HARDWARE_WORDS) - schema.model_fields.keys()  # A task's own setting keeps its name.
    return parse_words({f"cluster.{key}" if key in short else key: it for key, it in words.items()}, schema)


def _kept_settings(stored: Tree, settings: Settings, user: Tree) -> Tree:
    """A resumed run keeps how its rows were read, and its hub commits.

    It also keeps its models and contexts under a GPU profile, as those follow what fits a card, release by release.
    """
    data = READING_OF_0_1_0 | stored.get("data", {})
    models = {}
    for name, before in stored.get("models", {}).items():
        is_named = any(map(user.get("models", {}).get(name, {}).get, SOURCES))
        was_hosted = before.get("path") and not (before.get("url") or before.get("alias"))
        if was_hosted and name in settings.models and settings.models[name].is_hosted:
            models[name] = {"revisions": before.get("revisions", {})}
            if settings.profile != "cpu" and not name.endswith(START):  # A policy's start follows that policy.
                keys = ("max_model_len",) if is_named else ("max_model_len", "path")
                models[name] |= {key: before.get(key) for key in keys}
    return {"data": {key: data[key] for key in READING_OF_0_1_0}, "models": models}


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

"""A job: a task together with its resolved settings. The driver and every rollout worker have one.

A *source* is one named set of rows, such as `data.train.math`. In a mixture, each source may have its own task, rewards
and columns, so each source may have a job of its own.

A `SettingsTree` is a nested dictionary. The *memory plan* chooses the GPU counts and memory settings that the user
has left unset. A *hosted* model is one whose weights raylrl loads itself. An *alias* is a name under `models` that
stands for another model. A *policy* is a model that the task trains, and any other model is *frozen*.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.config.given import GivenSettings
from raylrl.config.overrides import SettingsTree, deep_merge
from raylrl.config.settings import Settings
from raylrl.conversation.types import Message
from raylrl.errors import UsageError
from raylrl.messages import with_default_system_message
from raylrl.models.chat import Chat
from raylrl.records import Row
from raylrl.tasks.api import Task
from raylrl.tasks.loading import TaskCode, TaskSpec
from raylrl.tasks.roles import Roles
from raylrl.tasks.user_code import UserFunction


@dataclass
class Job:
    """A task that is ready to run. To change a setting, call `with_settings`, which returns another job."""

    task: Task
    spec: TaskSpec
    """The task's code and settings, in a form from which another process can build the same task."""
    user_settings: SettingsTree = field(default_factory=dict)
    """The settings that the user chose, without any defaults. On a resume, these include the stored choices."""
    command_line_words: Sequence[str] = ()
    """The arguments on the command line, such as "steps=10". The hint on how to resume the run repeats them."""
    pinned_settings_by_model: SettingsTree = field(default_factory=dict)
    """For each model, the settings that the user or the task gave. The memory plan must not change those."""
    settings_by_origin: GivenSettings = field(default_factory=GivenSettings)
    """The user's settings, split by origin: the config file, the command line, or the run that is resumed."""
    estimated_step_s: float | None = None
    """How long the memory plan expects a step to take. A job without GPUs has no plan."""
    chats: dict[str, Chat] = field(default_factory=dict)
    """For each model, its tokenizer and chat template, once `chat` has loaded them."""
    _jobs_by_source: dict[str, "Job"] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.task.settings

    @property
    def task_code(self) -> TaskCode:
        """Where the task's class is defined: in a user's file, or in an installed module."""
        return self.spec.code

    @property
    def task_name(self) -> str:
        """The task's name, such as "gsm8k". For a user's file, that is the file's name without ".py"."""
        return self.task_code.name

    @cached_property
    def roles(self) -> Roles:
        """The groups of processes, such as learners and engines, that a training run of this job needs."""
        return Roles(self.task, self._source_tasks())

    def serving_roles(self, models: Sequence[str] | None = None) -> Roles:
        """Returns the groups of processes for a command that calls `models` and trains nothing, such as `raylrl eval`.

        By default, the models are the task's policies and the frozen models that it calls.
        """
        if models is None:
            models = [*self.task.policies, *self.roles.frozen_models]
        return Roles(self.task, self._source_tasks(), served_models=models)

    def for_source(self, source: str) -> "Job":
        """Returns the job for the rows of `source`, which has that source's own task, rewards and columns.

        For a source that overrides nothing, this job itself is returned.
        """
        if source not in self.spec.sources:
            return self
        if source not in self._jobs_by_source:
            self._jobs_by_source[source] = self._rebuilt_from(self.spec.for_source(source))
        return self._jobs_by_source[source]

    @property
    def source_jobs(self) -> list["Job"]:
        """The job for each source of training or evaluation rows, without repeats."""
        jobs: list[Job] = []
        for source in self.settings.data.sources(DATA_TRAIN_KEY, DATA_EVAL_KEY):
            source_job = self.for_source(source)
            if not any(source_job is listed_job for listed_job in jobs):
                jobs.append(source_job)
        return jobs or [self]

    def _source_tasks(self) -> list[Task]:
        return [source_job.task for source_job in self.source_jobs]

    def chat(self, name: str) -> Chat:
        """Returns the tokenizer and chat template of the model `name`, and loads them on the first call."""
        if name not in self.chats:
            self.chats[name] = Chat(name, self.settings.models[name])
        return self.chats[name]

    def adopt_chats(self, chats: dict[str, Chat]) -> None:
        """Takes tokenizers that another process has loaded. Loading one here would import torch, which is slow."""
        self.chats |= chats

    def check_can_give_logprobs(self, reader: str, writer: str) -> None:
        """Raises unless the model `reader` can give log-probs for the tokens that the model `writer` samples."""
        hosted_reader = self.settings.resolve_alias(reader)
        hosted_writer = self.settings.resolve_alias(writer)
        if not self.settings.models[hosted_reader].is_hosted:
            raise UsageError(f"{reader} must give log-probs, so it needs models.{reader}.path, and can have no url.")
        if self.chat(hosted_reader).vocabulary_digest != self.chat(hosted_writer).vocabulary_digest:
            raise UsageError(f"{reader} and {writer} have different tokenizers, so one cannot read the other's tokens.")

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Returns `messages` with the setting `system_prompt` as their system message, unless they have one already."""
        return with_default_system_message(messages, self.settings.system_prompt)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """Returns each policy's first prompt for `row`. This is empty if the task does not say what they are."""
        prompts = {}
        for name, messages in self.task.first_prompts(row).items():
            prompts[name] = self.with_system_prompt(messages)
        return prompts

    def user_function(self, reference: str | None) -> UserFunction | None:
        """Returns the user's function that a setting names as `./file.py:function`, or None if the setting is unset."""
        if not reference:
            return None
        return self.spec.functions[reference]

    def api_keys(self) -> dict[str, str]:
        """Returns the API key of each model behind a URL that needs one.

        The keys are read from this process's environment, and go only to the actor that makes the calls.
        """
        keys = {}
        for name, model in self.settings.models.items():
            if model.url and model.api_key_env:
                keys[name] = os.environ.get(model.api_key_env, "").strip()
                if not keys[name]:
                    # The setting's value is not shown, in case the user put the key itself there.
                    raise UsageError(f"models.{name}.api_key_env must name an environment variable that is set.")
        return keys

    def with_settings(self, changes: SettingsTree) -> "Job":
        """Returns a job like this one, with `changes` merged into its settings."""
        settings = deep_merge(self.spec.settings, changes)
        return self._rebuilt_from(replace(self.spec, settings=settings))

    def with_model_settings(self, name: str, **changes: object) -> "Job":
        """Returns a job with other settings for one model, such as the path of weights that this run has trained."""
        return self.with_settings({"models": {name: changes}})

    def with_verdict_cache_in(self, run_folder: Path) -> "Job":
        """Returns a job that caches its judges' answers in `run_folder`, unless `verdicts` names another folder."""
        cache_folder = self.settings.verdicts or str(run_folder / "verdicts")
        return self.with_settings({"verdicts": cache_folder})

    def _rebuilt_from(self, spec: TaskSpec) -> "Job":
        return replace(self, task=spec.build(), spec=spec, _jobs_by_source={})

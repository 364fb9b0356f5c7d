"""A job: a task with its resolved settings. The driver and every rollout worker have one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raylrl.config.data import EVAL, TRAIN
from raylrl.config.given import Given
from raylrl.config.overrides import Tree, merge
from raylrl.config.settings import TEACHER, Settings
from raylrl.conversation.types import Message
from raylrl.errors import UsageError
from raylrl.messages import with_system
from raylrl.models.chat import Chat
from raylrl.models.files import is_reward_model
from raylrl.records import Row
from raylrl.tasks.api import Task
from raylrl.tasks.loading import TaskSpec
from raylrl.tasks.user_code import UserFunction


@dataclass
class Job:
    task: Task
    spec: TaskSpec
    asked: Tree = field(default_factory=dict)
    """The user's own settings, from the file and the words."""
    words: Sequence[str] = ()
    """The command line, for the hint on how to resume."""
    pinned: Tree = field(default_factory=dict)
    """By model, the settings that the user or the task gave, and that a plan must therefore keep."""
    given: Given = field(default_factory=Given)
    """The part of `asked` that this command's own file and words gave."""
    estimated_step_s: float | None = None
    """By its plan, if it has one."""
    chats: dict[str, Chat] = field(default_factory=dict)
    """Those that have been loaded so far."""
    _by_source: dict[str, "Job"] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.task.settings

    def chat(self, name: str) -> Chat:
        if name not in self.chats:
            self.chats[name] = Chat(name, self.settings.models[name])
        return self.chats[name]

    def of(self, source: str) -> "Job":
        """The job as the rows of one source see it: with that source's task, rewards and columns."""
        if source in self.spec.sources and source not in self._by_source:
            spec = self.spec.of(source)
            self._by_source[source] = replace(self, task=spec.build(), spec=spec, _by_source={})
        return self._by_source.get(source, self)

    @property
    def of_sources(self) -> list["Job"]:
        """Each job that some rows see."""
        jobs = [self.of(it) for it in self.settings.data.sources(TRAIN, EVAL)] or [self]
        return list({id(it): it for it in jobs}.values())

    @property
    def scorers(self) -> list[str]:
        return list(dict.fromkeys(name for it in self.of_sources for name in it.task.scorers))

    @property
    def uses_sandbox(self) -> bool:
        return not self.settings.is_offline and any(it.task.uses_sandbox for it in self.of_sources)

    def frozen_models(self) -> list[str]:
        """Those that start beside the policies."""
        names = [name for it in self.of_sources for name in it.task.frozen_models()]
        names += [TEACHER] * bool(self.settings.distill.coef)
        return [] if self.settings.is_offline else list(dict.fromkeys(names))

    def used_models(self) -> list[str]:
        return [*self.task.policies, *self.frozen_models()]

    def served_models(self) -> list[str]:
        """Those of a run's models that need engines."""
        return [] if self.settings.is_offline else self.used_models()

    def check_reads_tokens_of(self, reader: str, writer: str) -> None:
        """Raises unless `reader` can give log-probs for the tokens that `writer` samples."""
        own, other = map(self.settings.target_of, (reader, writer))
        if not self.settings.models[own].is_hosted:
            raise UsageError(f"{reader} must give log-probs, so it needs models.{reader}.path, and can have no url.")
        if self.chat(own).vocabulary != self.chat(other).vocabulary:
            raise UsageError(f"{reader} and {writer} have different tokenizers, so one cannot read the other's tokens.")

    def prompt(self, messages: list[Message]) -> list[Message]:
        """As a policy is given it."""
        return with_system(messages, self.settings.system_prompt)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {name: self.prompt(it) for name, it in self.task.first_prompts(row).items()}

    def undeclared_models(self) -> list[str]:
        """Those that a user's task may start on first use. Our own tasks list every model that they call."""
        if all(type(it.task).frozen_models.__module__.startswith("raylrl.") for it in self.of_sources):
            return []
        return [it for it in self.settings.models if it not in self.used_models() and self.settings.has_model(it)]

    def hosted(self, names: Sequence[str]) -> list[str]:
        """The models that raylrl must host to serve `names`: an alias counts as its target, and a URL as none."""
        return [it for it in dict.fromkeys(map(self.settings.target_of, names)) if self.settings.models[it].is_hosted]

    def untrained_reward_model(self) -> str | None:
        """Its name, unless the task has none or the user has named one that is trained."""
        name = None if self.settings.is_offline else self.task.reward_model
        model = self.settings.models[name] if name else None
        return name if model and model.is_hosted and not is_reward_model(model) else None

    def function(self, reference: str | None) -> UserFunction | None:
        return self.spec.functions[reference] if reference else None

    def adopt_chats(self, chats: dict[str, Chat]) -> None:
        """Takes tokenizers that another process has loaded, as loading one here would import torch."""
        self.chats |= chats

    def with_model(self, name: str, **changes: object) -> "Job":
        """The job with other weights for one model, such as those that a stage has trained."""
        return self.changed({"models": {name: changes}})

    def with_verdict_cache_in(self, run_folder: Path) -> "Job":
        return self.changed({"verdicts": self.settings.verdicts or str(run_folder / "verdicts")})

    def changed(self, changes: Tree) -> "Job":
        spec = replace(self.spec, settings=merge(self.spec.settings, changes))
        return replace(self, task=spec.build(), spec=spec, _by_source={})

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

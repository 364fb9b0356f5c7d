"""A job: a task with its resolved settings. The driver and every rollout worker have one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raylrl.config.overrides import Tree, merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.models.chat import Chat
from raylrl.models.files import is_reward_model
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
    estimated_step_s: float | None = None
    """By its plan, if it has one."""
    _chats: dict[str, Chat] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.task.settings

    def chat(self, name: str) -> Chat:
        if name not in self._chats:
            self._chats[name] = Chat(name, self.settings.models[name])
        return self._chats[name]

    def used_models(self) -> list[str]:
        return [*self.task.policies, *self.task.frozen_models()]

    def undeclared_models(self) -> list[str]:
        """Those that a user's task may start on first use. Our own tasks list every model that they call."""
        if type(self.task).frozen_models.__module__.startswith("raylrl."):
            return []
        return [it for it in self.settings.models if it not in self.used_models() and self.settings.has_model(it)]

    def hosted(self, names: Sequence[str]) -> list[str]:
        """The models that raylrl must host to serve `names`: an alias counts as its target, and a URL as none."""
        return [it for it in dict.fromkeys(map(self.settings.target_of, names)) if self.settings.models[it].is_hosted]

    def untrained_reward_model(self) -> str | None:
        """Its name, unless the task has none or the user has named one that is trained."""
        name = self.task.reward_model
        model = self.settings.models[name] if name else None
        return name if model and model.is_hosted and not is_reward_model(model) else None

    def function(self, reference: str | None) -> UserFunction | None:
        return self.spec.functions[reference] if reference else None

    def adopt_chats(self, chats: dict[str, Chat]) -> None:
        """Takes tokenizers that another process has loaded, as loading one here would import torch."""
        self._chats |= chats

    def with_model(self, name: str, **changes: object) -> "Job":
        """The job with other weights for one model, such as those that a stage has trained."""
        return self.changed({"models": {name: changes}})

    def with_verdict_cache_in(self, run_folder: Path) -> "Job":
        return self.changed({"verdicts": self.settings.verdicts or str(run_folder / "verdicts")})

    def changed(self, changes: Tree) -> "Job":
        spec = replace(self.spec, settings=merge(self.spec.settings, changes))
        return replace(self, task=spec.build(), spec=spec)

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

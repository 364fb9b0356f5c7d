"""The hosted roles of a job."""

from dataclasses import dataclass, replace
from typing import Literal

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import Tree, merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.sizing.shape import Shape, shape_of
from raylrl.stages.reward_model import untrained_reward_model

Kind = Literal["learner", "engines", "scorer"]


@dataclass(frozen=True)
class Role:
    name: str  # The model's.
    kind: Kind
    model: ModelSettings
    settings: Settings
    is_policy: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.kind}"

    @property
    def gpus(self) -> float:
        """One process's share of a GPU."""
        return self.model.learner.gpus if self.kind == "learner" else self.model.gpus

    @property
    def is_vllm(self) -> bool:
        return self.kind == "engines" and self.model.engine_name == "vllm"

    @property
    def shape(self) -> Shape:
        return shape_of(self.model, is_language_model=self.is_policy or self.kind == "engines", adapted=self.is_policy)

    @property
    def context(self) -> int:
        """The longest sequence that it may be given, in tokens."""
        limits = self.model.max_model_len, self.shape.max_positions
        return min((limit for limit in limits if limit), default=4096)

    def changed(self, changes: Tree) -> "Role":
        """With `changes` to its model's settings."""
        return replace(self, model=ModelSettings.model_validate(merge(self.model.model_dump(), changes)))


def roles_of(job: Job) -> list[Role]:
    """Those that a run starts. A model behind a URL has none, and an alias has its target's."""
    settings, task = job.settings, job.task
    used = [*task.policies, *task.frozen_models()]
    for name in used:
        if not settings.has_model(name) or (name in task.policies and not settings.models[name].is_hosted):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
    trained = [*task.policies, untrained_reward_model(job)]
    roles = []
    for name in dict.fromkeys(map(settings.target_of, used)):
        model, is_policy = settings.models[name], name in task.policies
        if name in trained:
            roles.append(Role(name, "learner", model, settings, is_policy))
        if model.is_hosted:
            roles.append(Role(name, "scorer" if name in task.scorers else "engines", model, settings, is_policy))
    return roles

"""The hosted roles of a job, and which of their sizes a plan may choose."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from raylrl.cluster.resources import Resources, learner_resources, pool_resources
from raylrl.config.models import ModelSettings
from raylrl.config.overrides import Tree, merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.sizing.shape import ModelShape, shape_of
from raylrl.tasks.job import Job

Kind = Literal["learner", "engines", "scorer"]


@dataclass(frozen=True)
class Role:
    name: str  # The model's name.
    kind: Kind
    model: ModelSettings
    settings: Settings
    shape: ModelShape
    is_policy: bool = False
    """Whether this job trains it by RL."""
    pinned: Tree = field(default_factory=dict)
    """What the user or the task set: under `models.NAME.learner` for a learner, and else under `models.NAME`."""
    planned: Tree = field(default_factory=dict)
    """What a plan has chosen, under the same key."""

    def __str__(self) -> str:
        return f"{self.name} {self.kind}"

    @property
    def key(self) -> str:
        return f"models.{self.name}{'.learner' * (self.kind == 'learner')}"

    @property
    def gpus(self) -> float:
        """One process's share of a GPU."""
        return self.model.learner.gpus if self.kind == "learner" else self.model.gpus

    @property
    def width(self) -> int:
        """The GPUs that one worker or replica lies on."""
        return 1 if self.kind == "learner" else self.model.tensor_parallel

    @property
    def processes(self) -> int:
        """Workers, or the least number of replicas."""
        return self.model.learner.workers if self.kind == "learner" else self.model.min_replicas

    @property
    def resources(self) -> Resources:
        settings = self.settings.model_copy(update={"models": {self.name: self.model}})
        return (learner_resources if self.kind == "learner" else pool_resources)(settings, self.name)

    @property
    def is_vllm(self) -> bool:
        return self.kind == "engines" and self.model.engine_name == "vllm"

    @property
    def context(self) -> int:
        """The longest sequence that it may be given, in tokens."""
        limits = self.model.max_model_len, self.shape.architecture.max_positions
        return min((limit for limit in limits if limit), default=4096)

    def sized(self, **sizes: Any) -> "Role":
        """With those of `sizes` that are not pinned."""
        free = _without(sizes, self.pinned)
        if self.kind == "learner":
            update: Tree = {"learner": self.model.learner.model_copy(update=free)}
        else:
            update = free | {"engine_kwargs": self.model.engine_kwargs | free.get("engine_kwargs", {})}
        return replace(self, model=self.model.model_copy(update=update), planned=merge(self.planned, free))


def roles_of(job: Job) -> list[Role]:
    """The roles that a training run starts."""
    return roles_for(job, job.used_models(), is_training=True)


def roles_for(job: Job, used: Sequence[str], *, is_training: bool) -> list[Role]:
    """A model behind a URL has none, and an alias has its target's."""
    settings, task = job.settings, job.task
    policies = task.policies if is_training else ()
    for name in used:
        if not settings.has_model(name) or (name in policies and not settings.models[name].is_hosted):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
    trained = [*policies, job.untrained_reward_model()] if is_training else []
    roles = []
    for name in (it for it in dict.fromkeys(map(settings.target_of, used)) if settings.models[it].is_hosted):
        model, is_policy, pinned = settings.models[name], name in policies, job.pinned.get(name, {})
        shape = shape_of(model, is_language_model=name not in job.scorers, is_policy=is_policy)
        if name in trained:
            roles.append(Role(name, "learner", model, settings, shape, is_policy, pinned.get("learner", {})))
        kind: Kind = "scorer" if name in job.scorers else "engines"
        if not (is_training and settings.is_offline):
            roles.append(Role(name, kind, model, settings, shape, is_policy, pinned))
    return roles


def place_of(role: Role) -> str:
    """A reward model's learner ends before its scorer starts, so the two have one place between them."""
    return str(role) if role.is_policy else role.name


def _without(sizes: Tree, pinned: Tree) -> Tree:
    nested = {key: _without(it, pinned.get(key, {})) for key, it in sizes.items() if isinstance(it, dict)}
    flat = {key: it for key, it in sizes.items() if key not in nested and key not in pinned}
    return flat | {key: it for key, it in nested.items() if it}

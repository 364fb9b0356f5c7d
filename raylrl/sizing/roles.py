"""A job's roles as a plan sees them: each with its model's shape, and with the sizes that the plan is trying.

A *job* is a task together with its settings. A *role* is a group of processes that do the same work, such as the
policy's learner or the judge's engines. A learner has *workers*, and other roles have *replicas*. A *rank* is one
worker, or one GPU's part of a replica.

The *plan* chooses each role's *sizes*, which are settings such as its number of workers. A setting is *pinned* if the
user or the task gave it, so that the plan may not change it.

A *place* is the room that is reserved for a role. Roles that never run together, such as a reward model's learner and
the scorer that later serves it, use the same place.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from raylrl.cluster.resources import Resources, learner_resources, pool_resources
from raylrl.config.models import ModelSettings
from raylrl.config.overrides import SettingsTree, deep_merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.sizing.shape import ModelShape, shape_of
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Role, RoleKind, Roles
from raylrl.tasks.stages import Stage

DEFAULT_MAX_SEQUENCE_TOKENS = 4096  # For a model whose config states no longest sequence.


@dataclass(frozen=True)
class SizedRole:
    """One of a job's roles, at one size."""

    model_name: str
    """The model's name under `models`, such as "policy" or "judge"."""
    kind: RoleKind
    """A "learner" trains the model, "engines" sample from it, and a "scorer" runs an encoder or a reward model."""
    settings_key: str
    """The section of the settings that sizes the role: `models.NAME.learner` for a learner, and else `models.NAME`."""
    model_settings: ModelSettings
    """The model's settings, with what the plan has chosen so far."""
    job_settings: Settings
    """The settings of the whole job."""
    shape: ModelShape
    """The model's layers and parameter counts, as read from its config."""
    main_stage: Stage
    """The stage that the job's run ends with: RL, SFT or DPO."""
    is_policy: bool = False
    """Whether the model is trained in the run's main stage. A reward model is not, as its stage comes earlier."""
    pinned_settings: SettingsTree = field(default_factory=dict)
    """What the user or the task set under `settings_key`."""
    planned_settings: SettingsTree = field(default_factory=dict)
    """What the plan has chosen under `settings_key`."""

    def __str__(self) -> str:
        """Returns the role's unique name, such as "policy learner", for messages and as a key of mappings."""
        return f"{self.model_name} {self.kind}"

    @property
    def gpus_per_rank(self) -> float:
        """The setting `gpus`: 1 if each rank has a whole GPU, a fraction if it shares one, and 0 on CPUs."""
        return self.model_settings.learner.gpus if self.kind == "learner" else self.model_settings.gpus

    @property
    def is_on_gpu(self) -> bool:
        return self.gpus_per_rank > 0

    @property
    def tensor_parallel(self) -> int:
        """The number of GPUs that one replica is split over. It is 1 for a learner, as no worker is split."""
        return 1 if self.kind == "learner" else self.model_settings.tensor_parallel

    @property
    def workers_or_replicas(self) -> int:
        """The number of a learner's workers, or the least number of replicas of engines or a scorer."""
        return self.model_settings.learner.workers if self.kind == "learner" else self.model_settings.min_replicas

    @property
    def rank_count(self) -> int:
        """The number of ranks in all of the role's workers or replicas."""
        return self.workers_or_replicas * self.tensor_parallel

    @property
    def total_gpus(self) -> float:
        """The GPUs that all of the role's ranks have together. This may be a fraction."""
        return self.rank_count * self.gpus_per_rank

    @property
    def ray_resources(self) -> Resources:
        """What the role would ask Ray for at this size."""
        settings = self.job_settings.model_copy(update={"models": {self.model_name: self.model_settings}})
        if self.kind == "learner":
            return learner_resources(settings, self.model_name)
        return pool_resources(settings, self.model_name)

    @property
    def is_vllm(self) -> bool:
        return self.kind == "engines" and self.model_settings.engine_name == "vllm"

    @property
    def max_sequence_tokens(self) -> int:
        """The longest sequence that the role may be given, in tokens."""
        limits = [self.model_settings.max_model_len, self.shape.architecture.max_positions]
        known_limits = [limit for limit in limits if limit]
        return min(known_limits, default=DEFAULT_MAX_SEQUENCE_TOKENS)

    def with_sizes(self, **sizes: Any) -> "SizedRole":
        """Returns a copy of the role with `sizes` applied, except for those that are pinned.

        Each size is a setting in the role's section, such as `workers=4`.
        """
        free_sizes = _without_pinned(sizes, self.pinned_settings)
        model_changes: SettingsTree
        if self.kind == "learner":
            model_changes = {"learner": self.model_settings.learner.model_copy(update=free_sizes)}
        else:
            engine_kwargs = self.model_settings.engine_kwargs | free_sizes.get("engine_kwargs", {})
            model_changes = free_sizes | {"engine_kwargs": engine_kwargs}
        model = self.model_settings.model_copy(update=model_changes)
        return replace(self, model_settings=model, planned_settings=deep_merge(self.planned_settings, free_sizes))


def sized_roles_of_run(job: Job) -> list[SizedRole]:
    """Returns the roles that a training run starts at its beginning, at the sizes that the job's settings give."""
    return to_sized_roles(job, job.roles, with_on_demand=False)


def to_sized_roles(job: Job, job_roles: Roles, *, with_on_demand: bool) -> list[SizedRole]:
    """Returns `job_roles` with their models' shapes. The sandbox for code has no model, and is left out.

    Roles that start only when a task first calls them are left out, unless `with_on_demand` is set.
    """
    settings = job.settings
    # `required_models` are all that the command needs from its start. Of those, `trained_models` are a run's policies.
    for name in job_roles.required_models:
        # raylrl must load a model's weights itself to train it, so neither a URL nor another model's alias will do.
        is_trained_without_weights = name in job_roles.trained_models and not settings.models[name].is_hosted
        if not settings.has_model(name) or is_trained_without_weights:
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
    roles = []
    for job_role in job_roles:
        if job_role.kind != "sandbox" and (with_on_demand or not job_role.is_on_demand):
            roles.append(_with_shape(job, job_role, is_policy=job_role.name in job_roles.trained_models))
    return roles


def _with_shape(job: Job, job_role: Role, *, is_policy: bool) -> SizedRole:
    name = job_role.name
    model = job.settings.models[name]
    shape = shape_of(model, is_language_model=name not in job.roles.scorer_models, is_policy=is_policy)
    pinned = job.pinned_settings_by_model.get(name, {})
    if job_role.kind == "learner":
        pinned = pinned.get("learner", {})
    return SizedRole(
        model_name=name,
        kind=job_role.kind,
        settings_key=job_role.settings_key,
        model_settings=model,
        job_settings=job.settings,
        shape=shape,
        main_stage=job.roles.main_stage,
        is_policy=is_policy,
        pinned_settings=pinned,
    )


def place_of(role: SizedRole) -> str:
    """Returns the name of the role's place. A policy's learner and its engines each have a place of their own.

    A reward model's learner ends before its scorer starts, so those two roles use the same place.
    """
    return str(role) if role.is_policy else role.model_name


def largest_in_each_place(roles: Iterable[SizedRole], size_of: Callable[[SizedRole], Any]) -> dict[str, SizedRole]:
    """Returns the largest role of each place, by the place's name. A place needs as much room as that role does."""
    largest_by_place = {}
    for role in sorted(roles, key=size_of):
        largest_by_place[place_of(role)] = role  # A larger role comes later, and replaces a smaller one.
    return largest_by_place


def total_gpus_side_by_side(roles: Iterable[SizedRole]) -> float:
    """Returns the GPUs that `roles` take if all run at once, with each place counted once. This may be a fraction."""
    gpus_by_place = {place_of(role): role.total_gpus for role in roles}
    return sum(gpus_by_place.values())


def _without_pinned(sizes: SettingsTree, pinned: SettingsTree) -> SettingsTree:
    """Returns the entries of `sizes` that are not pinned, at any depth."""
    free_values = {}
    free_sections = {}
    for key, size in sizes.items():
        if isinstance(size, dict):
            free_section = _without_pinned(size, pinned.get(key, {}))
            if free_section:
                free_sections[key] = free_section
        elif key not in pinned:
            free_values[key] = size
    return free_values | free_sections

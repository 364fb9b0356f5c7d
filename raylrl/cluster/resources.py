"""The CPUs, GPUs and node labels that each role of a job needs."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from raylrl.config.models import LearnerSettings, ModelSettings
from raylrl.config.section import Placed
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.tasks.job import Job

# Roles without a GPU take turns on the same cores, so they reserve a nominal share, and all fit a two-core node.
CPUS_PER_ROLE = 0.1
CPUS_ON_SHARED_CARDS = 0.001  # Their holder has reserved the cores, and Ray Train must ask for something.
ACCELERATOR_SHARE = 0.001  # How Ray itself asks for a type of accelerator.
SANDBOX = "the sandbox"  # The sandbox's pool. Other pools have their models' names, in which a space is unlikely.


@dataclass(frozen=True)
class Resources:
    """`count` processes, each of which needs all of `bundle` on one node that has `labels`."""

    role: str
    setting: str
    """The section of the settings that sizes it."""
    bundle: dict[str, float]
    labels: dict[str, str] = field(default_factory=dict)
    count: int = 1
    pool: str | None = None
    """The pool's name, if the role is one."""
    learner: str | None = None
    """The model's name, if the role is a learner group."""
    alternative: "Resources | None" = None
    """A role that runs before or after this one, and never beside it."""

    @property
    def gpus(self) -> float:
        return self.bundle.get("GPU", 0)

    @property
    def is_selective(self) -> bool:
        """Whether only some nodes suit it, by their labels or their accelerator."""
        return bool(self.labels or self.bundle.keys() - {"CPU", "GPU"})

    @property
    def goes_early(self) -> bool:
        """Whether it must be placed before the roles that fit anywhere."""
        return self.is_selective or self.gpus > 1 or bool(self.learner and self.gpus and self.count > 1)

    def __str__(self) -> str:
        needs = [f"{amount:g} {name}" for name, amount in self.bundle.items() if name in ("CPU", "GPU")]
        needs += [name.replace("_type:", " ") for name in self.bundle if name not in ("CPU", "GPU")]
        needs += [f"label {name}={value}" for name, value in self.labels.items()]
        return f"{self.role} ({self.count} x {', '.join(needs)})"


def pool_resources(settings: Settings, name: str) -> Resources:
    """For the pool at its smallest size."""
    if name == SANDBOX:
        box = settings.sandbox
        return Resources("sandboxes", "sandbox", _bundle(box, 0), box.labels, box.min_replicas, pool=name)
    model = settings.models[name]
    bundle = _bundle(model, model.gpus * model.tensor_parallel)
    return Resources(f"{name} engines", f"models.{name}", bundle, model.labels, model.min_replicas, pool=name)


def learner_resources(settings: Settings, name: str) -> Resources:
    own = settings.models[name].learner
    bundle, labels = _bundle(own, own.gpus), own.labels
    if settings.takes_turns(name, learner=True):
        bundle, labels = {"CPU": CPUS_ON_SHARED_CARDS}, {}
    return Resources(f"{name} learner", f"models.{name}.learner", bundle, labels, own.workers, learner=name)


def card_resources(job: Job, trained: Collection[str]) -> Resources | None:
    """For the holders of the cards on which roles take turns. Each has as many as any engine needs on one node."""
    if not (roles := _turn_takers(job, trained)):
        return None
    (first_key, first), *others = roles.items()
    for key, role in others:
        if (role.accelerator, role.labels) != (first.accelerator, first.labels):
            raise UsageError(f"{key} takes turns with {first_key}, so both need the same accelerator and labels.")
    width = _holder_width(roles.values())
    bundle, count = _bundle(first, width * bool(first.gpus)), shared_cards(job, trained) // width
    return Resources("roles that take turns", "colocate", bundle, first.labels, count)


def shared_cards(job: Job, trained: Collection[str]) -> int:
    """As many as the largest learner or frozen pool needs. A policy's engines follow their learner."""
    roles = _turn_takers(job, trained)
    counts = (
        it.workers if isinstance(it, LearnerSettings) else it.min_replicas * it.tensor_parallel
        for key, it in roles.items()
        if f"{key}.learner" not in roles or key.removeprefix("models.") not in trained
    )
    width = _holder_width(roles.values())
    return math.ceil(max(counts, default=0) / width) * width


def colocated_replicas(job: Job, pool: str, trained: Collection[str]) -> int:
    """How many of a pool's replicas take turns. Any further ones have GPUs of their own, and never sleep."""
    if not job.settings.takes_turns(pool):
        return 0
    model, has_learner = job.settings.models[pool], pool in trained and job.settings.takes_turns(pool, learner=True)
    cards = model.learner.workers if has_learner else shared_cards(job, trained)
    return min(model.min_replicas, cards // model.tensor_parallel)


def _turn_takers(job: Job, trained: Collection[str]) -> dict[str, ModelSettings | LearnerSettings]:
    """By their keys in the settings."""
    settings, roles = job.settings, dict[str, ModelSettings | LearnerSettings]()
    for name in job.hosted(job.used_models() + job.undeclared_models()) if settings.colocate is True else ():
        has_learner = name in trained or (trained and name == job.untrained_reward_model())
        if has_learner and settings.takes_turns(name, learner=True):
            roles[f"models.{name}.learner"] = settings.models[name].learner
        if settings.takes_turns(name) and not (trained and settings.is_offline):
            roles[f"models.{name}"] = settings.models[name]
    return roles


def _holder_width(roles: Iterable[ModelSettings | LearnerSettings]) -> int:
    return math.lcm(*(it.tensor_parallel for it in roles if isinstance(it, ModelSettings)))


def worker_resources(settings: Settings) -> Resources | None:
    """None if they stay beside the driver, where they keep no other node from being released."""
    own = settings.rollout
    is_placed = own.cpus or own.labels or own.accelerator
    return Resources("rollout workers", "rollout", _bundle(own, 0), own.labels, own.workers) if is_placed else None


def job_resources(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> list[Resources]:
    """For a command that calls the models `used`, and has a learner for those that are `trained`."""
    settings = job.settings
    served = [] if trained and settings.is_offline else job.hosted(used)
    pools = [pool_resources(settings, name) for name in served + [SANDBOX] * job.uses_sandbox]
    pools = [replace(it, count=it.count - colocated_replicas(job, str(it.pool), trained)) for it in pools]
    learners = [learner_resources(settings, name) for name in trained]
    return list(filter(None, [card_resources(job, trained), *pools, *learners, worker_resources(settings)]))


def run_resources(job: Job) -> list[Resources]:
    roles = job_resources(job, job.used_models(), trained=job.task.policies)
    if name := job.untrained_reward_model():  # It is trained and then served, not both at once.
        learner = learner_resources(job.settings, name)
        roles = [replace(learner, alternative=it) if it.pool == name else it for it in roles]
    return roles


def pool_label(pool: str) -> str:
    """A pool's name in metrics."""
    return "sandbox" if pool == SANDBOX else pool


def total_gpus(roles: Iterable[Resources]) -> float:
    return round(sum(it.gpus * it.count for it in roles), 6)


def _bundle(role: Placed, gpus: float) -> dict[str, float]:
    bundle = {"CPU": role.cpus or max(gpus, CPUS_PER_ROLE), "GPU": gpus}
    bundle |= {f"accelerator_type:{role.accelerator}": ACCELERATOR_SHARE} if role.accelerator else {}
    return {name: amount for name, amount in bundle.items() if amount}

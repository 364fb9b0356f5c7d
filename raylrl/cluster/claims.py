"""What each role claims from the cluster."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from raylrl.config.section import Placed
from raylrl.config.settings import Settings

# Roles without a GPU take turns on the same cores, so they claim a token share, and all fit a two-core node.
CPUS_PER_ROLE = 0.1
ACCELERATOR_SHARE = 0.001  # How Ray itself asks for a type of accelerator.
SANDBOX = "the sandbox"  # Among the pools, which otherwise go by their models' names.


@dataclass(frozen=True)
class Claim:
    """`count` processes, each of which needs all of `resources` on one node that has `labels`."""

    role: str
    setting: str
    resources: dict[str, float]
    labels: dict[str, str] = field(default_factory=dict)
    count: int = 1
    pool: str | None = None
    learner: str | None = None
    alternative: "Claim | None" = None
    """A role that runs before or after this one, and never beside it."""

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def is_choosy(self) -> bool:
        return bool(self.labels or self.resources.keys() - {"CPU", "GPU"})

    @property
    def goes_early(self) -> bool:
        return self.is_choosy or self.gpus > 1 or bool(self.learner and self.gpus and self.count > 1)

    def __str__(self) -> str:
        needs = [f"{amount:g} {name}" for name, amount in self.resources.items() if name in ("CPU", "GPU")]
        needs += [name.replace("_type:", " ") for name in self.resources if name not in ("CPU", "GPU")]
        needs += [f"label {name}={value}" for name, value in self.labels.items()]
        return f"{self.role} ({self.count} x {', '.join(needs)})"


def pool_claim(settings: Settings, name: str) -> Claim:
    """For the least number of its replicas."""
    if name == SANDBOX:
        box = settings.sandbox
        return Claim("sandboxes", "sandbox", _resources(box, 0), box.labels, box.min_replicas, pool=name)
    model = settings.models[name]
    resources = _resources(model, model.gpus * model.tensor_parallel)
    return Claim(f"{name} engines", f"models.{name}", resources, model.labels, model.min_replicas, pool=name)


def learner_claim(settings: Settings, name: str) -> Claim:
    own = settings.models[name].learner
    resources = _resources(own, own.gpus)
    return Claim(f"{name} learner", f"models.{name}.learner", resources, own.labels, own.workers, learner=name)


def rollout_claim(settings: Settings) -> Claim | None:
    """None if they stay beside the driver, where they keep no other node from being released."""
    own = settings.rollout
    is_placed = own.cpus or own.labels or own.accelerator
    return Claim("rollout workers", "rollout", _resources(own, 0), own.labels, own.workers) if is_placed else None


def total_gpus(claims: Iterable[Claim]) -> float:
    return round(sum(claim.gpus * claim.count for claim in claims), 6)


def _resources(role: Placed, gpus: float) -> dict[str, float]:
    resources = {"CPU": role.cpus or max(gpus, CPUS_PER_ROLE), "GPU": gpus}
    resources |= {f"accelerator_type:{role.accelerator}": ACCELERATOR_SHARE} if role.accelerator else {}
    return {name: amount for name, amount in resources.items() if amount}

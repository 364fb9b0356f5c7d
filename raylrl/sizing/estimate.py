"""Each role's peak memory. docs/memory.md says what is counted."""

from dataclasses import dataclass

from raylrl.cluster.cards import GB
from raylrl.job import Job
from raylrl.sizing.learner import learner_bytes
from raylrl.sizing.roles import Role, roles_of
from raylrl.sizing.serving import engine_bytes, scorer_bytes

PARTS_IN_BYTES = {"learner": learner_bytes, "engines": engine_bytes, "scorer": scorer_bytes}


@dataclass(frozen=True)
class Estimate:
    """One process of a role at its peak: on its GPU if it has one, and else its resident size."""

    role: str
    gpus: float
    """The process's share of a GPU."""
    parts: dict[str, float]
    """In GB of 2**30 bytes."""

    @property
    def gb(self) -> float:
        return sum(self.parts.values())


def estimate(job: Job) -> list[Estimate]:
    """For every hosted role of a run. It reads the models' configs, and no weights."""
    return [estimate_of(role) for role in roles_of(job)]


def estimate_of(role: Role) -> Estimate:
    parts = PARTS_IN_BYTES[role.kind](role)
    return Estimate(str(role), role.gpus, {name: size / GB for name, size in parts.items() if size})

"""Estimates each role's peak memory, from its model's shape and its settings. docs/memory.md says what is counted.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. A *rank* is one worker, or one GPU's part of a replica.

Roles that *take turns* use the same device one after the other, and each *sleeps* between its turns, with its tensors
moved off the device: from a GPU to host memory, or from a CPU's memory to disk. A `Job` is a task together with its
settings.
"""

from dataclasses import dataclass

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.engine_memory import engine_bytes_by_part, scorer_bytes_by_part
from raylrl.sizing.learner_memory import learner_bytes_by_part, learner_bytes_moved_on_sleep
from raylrl.sizing.roles import SizedRole, sized_roles_of_run
from raylrl.sizing.runtime import runtime_overhead_gb
from raylrl.tasks.job import Job


@dataclass(frozen=True)
class MemoryEstimate:
    """The peak memory of one of a role's ranks: on its GPU if it has one, and otherwise its resident size."""

    role_name: str
    """The role's name in messages, such as "policy learner"."""
    gpus_per_rank: float
    """The rank's share of a GPU, or 0 if it runs on CPUs."""
    gb_by_part: dict[str, float]
    """The size of each part, such as "weights", in GB of 2**30 bytes. Parts that take nothing are left out."""

    @property
    def total_gb(self) -> float:
        """The sum of the parts."""
        return sum(self.gb_by_part.values())


def peak_memory_of_each_role(job: Job) -> list[MemoryEstimate]:
    """Returns an estimate for each role that a run of `job` starts. This reads the models' configs, and no weights."""
    return [peak_memory_per_rank(role) for role in sized_roles_of_run(job)]


def peak_memory_per_rank(role: SizedRole) -> MemoryEstimate:
    """Returns the estimate for one rank of `role`."""
    gb_by_part = {}
    for part, part_bytes in _bytes_by_part(role).items():
        if part_bytes:
            gb_by_part[part] = part_bytes / GB
    return MemoryEstimate(str(role), role.gpus_per_rank, gb_by_part)


def bytes_moved_on_sleep(role: SizedRole) -> float:
    """Returns what one of the role's ranks moves from its GPU to the host when it goes to sleep."""
    if role.kind == "learner":
        return learner_bytes_moved_on_sleep(role)
    return _bytes_by_part(role)["weights"]  # A KV cache is dropped, and not moved.


def peak_gb_of_cpu_roles(job: Job) -> float:
    """Returns the peak memory of all the roles that have no GPU, if they run together on one machine."""
    always_held_gb = 0.0
    largest_turn_gb = 0.0  # Of the roles that take turns, only one is awake at a time.
    for role in sized_roles_of_run(job):
        if role.is_on_gpu:
            continue
        awake_gb = peak_memory_per_rank(role).total_gb
        takes_turns = job.settings.is_colocated(role.model_name, learner=role.kind == "learner")
        # A process that sleeps keeps only its runtime overhead, except that vLLM's CPU build frees nothing.
        asleep_gb = runtime_overhead_gb(role) if takes_turns and not role.is_vllm else awake_gb
        always_held_gb += asleep_gb * role.rank_count
        largest_turn_gb = max(largest_turn_gb, (awake_gb - asleep_gb) * role.rank_count)
    return always_held_gb + largest_turn_gb


def _bytes_by_part(role: SizedRole) -> dict[str, float]:
    if role.kind == "learner":
        return learner_bytes_by_part(role)
    if role.kind == "engines":
        return engine_bytes_by_part(role)
    return scorer_bytes_by_part(role)

"""Sizes one role whose processes have whole GPUs to themselves.

A *role* is a group of processes that do the same work, such as the policy's learner or the judge's engines. The *plan*
chooses each role's sizes, and an *option* is a copy of the role with one choice of sizes. A *fill* is the largest share
of a GPU's memory that the plan allows itself to use, such as 0.85. An engine's KV cache is measured in *contexts*, each
of which is one sequence of full length.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from raylrl.cluster.hardware import Hardware
from raylrl.sizing.capacity import FILLS, HIGHEST_FILL, Capacity, fits_on_host, has_pinned_memory
from raylrl.sizing.engine_options import AMPLE_CONTEXTS, least_taken_gb, sized_within, tensor_parallel_sizes
from raylrl.sizing.learner_options import (
    SEQUENCE_PARALLEL_SIZES,
    lean_learner_options,
    learner_options_by_savings,
    worker_counts,
)
from raylrl.sizing.memory import estimate_of
from raylrl.sizing.roles import SizedRole, largest_in_each_place
from raylrl.sizing.step_time import StepTimer

# Two times count as tied if they differ by less than 10% plus 0.25 s, as the estimate is no more precise than that.
TIED_SHARE = 0.1
TIED_S = 0.25

Option = TypeVar("Option")


@dataclass(frozen=True)
class WholeGpuSizer:
    """Finds the fewest GPUs that a role fits on, and its best sizes for a given number of processes."""

    hardware: Hardware
    capacities: Mapping[str, Capacity]
    """The memory that each role can count on, by `str(role)`."""
    timer: StepTimer

    def on_fewest_gpus(self, role: SizedRole, contexts: int, fill: float) -> SizedRole | None:
        """Returns the role with the fewest workers, or the least tensor parallelism, that fit. None if nothing fits."""
        role = role.sized(gpus=1)
        if role.kind == "learner":
            return self._with_fewest_workers(role, fill)
        capacity = self.capacities[str(role)]
        for size in tensor_parallel_sizes(role, capacity, self.hardware):
            option = role.sized(tensor_parallel=size) if role.is_vllm else role
            if least_taken_gb(option, capacity, contexts) <= serving_budget_gb(option, capacity, fill):
                return option
        return None

    def with_processes(self, role: SizedRole, count: int) -> SizedRole:
        """Returns a role from `on_fewest_gpus` with `count` workers or replicas, and with all its other sizes."""
        if role.kind == "learner":
            return self._learner_with_workers(role, count)
        role = role.sized(replicas=count)
        capacity = self.capacities[str(role)]
        budget_gb = serving_budget_gb(role, capacity, _fill_for_serving(role, capacity))
        return sized_within(role, capacity, budget_gb, shares_gpu=False)

    def _with_fewest_workers(self, learner: SizedRole, fill: float) -> SizedRole | None:
        counts = worker_counts(learner, self.hardware.gpus)
        # To try every count on a large cluster is slow, so a few counts first show whether any count can fit.
        if not any(self._can_fit(learner.sized(workers=count), fill) for count in _leanest_counts(counts)):
            return None
        for count in counts:
            option = learner.sized(workers=count)
            if self._can_fit(option, fill):
                return option
        return None

    def _learner_with_workers(self, learner: SizedRole, most_workers: int) -> SizedRole:
        """Returns the learner with its fastest sizes, and with as many workers as fit, up to `most_workers`.

        The lowest fill at which anything fits is used. More workers need not fit where fewer do: at ZeRO stage 0, a
        second worker adds a buffer.
        """
        for fill in FILLS:
            for workers in range(most_workers, learner.processes - 1, -1):
                fastest = self._fastest_learner(learner.sized(workers=workers), fill)
                if fastest:
                    return fastest
        raise AssertionError(f"The {learner} was found to fit with {learner.processes} workers, and does not.")

    def _fastest_learner(self, learner: SizedRole, fill: float) -> SizedRole | None:
        """Returns the fastest option among those that fit with the fewest savings, or None if no option fits.

        *Savings* are settings that trade time for memory, such as `tiled_mlp`. Ties go to the lower ZeRO stage.
        """
        for options in learner_options_by_savings(learner):
            fitting_options = [option for option in options if self._fits(option, fill)]
            if fitting_options:
                return first_of_fastest(fitting_options, lambda option: self.timer.role_time(option).alone_s)
        return None

    def _can_fit(self, learner: SizedRole, fill: float) -> bool:
        """Returns whether any choice of its other sizes makes the learner fit with the workers that it has."""
        return any(self._fits(option, fill) for option in lean_learner_options(learner))

    def _fits(self, learner: SizedRole, fill: float) -> bool:
        capacity = self.capacities[str(learner)]
        return estimate_of(learner).gb <= capacity.room_gb(fill) and fits_on_host(learner, capacity)


def whole_gpu_count(roles: Sequence[SizedRole]) -> int:
    """Returns the GPUs that roles with whole GPUs take in all. Of roles that never run together, the larger counts."""

    def gpus_of(role: SizedRole) -> int:
        return role.processes * role.width

    largest_roles = largest_in_each_place(roles, gpus_of).values()
    return sum(gpus_of(role) for role in largest_roles)


def serving_budget_gb(role: SizedRole, capacity: Capacity, fill: float) -> float:
    """Returns the memory that an engine or a scorer may take on a GPU that it has to itself."""
    if has_pinned_memory(role):
        if fill == HIGHEST_FILL:  # A size that the user has set may fill more of the GPU than a plan would.
            return capacity.room_gb(fill=1)
        return capacity.room_gb(fill)
    # The buffers that receive new weights exist only while the engine is idle, so they may use the memory that `fill`
    # leaves free.
    sync_buffers_gb = estimate_of(role).parts.get("buffers", 0) if role.is_vllm else 0
    return min(capacity.room_gb(fill) + sync_buffers_gb, capacity.room_gb(HIGHEST_FILL))


def first_of_fastest(options: Sequence[Option], seconds_of: Callable[[Option], float]) -> Option:
    """Returns the first of `options` that is as fast as any, as far as the estimate can tell."""
    times_s = [seconds_of(option) for option in options]
    slowest_tied_s = (1 + TIED_SHARE) * min(times_s) + TIED_S
    tied_options = [option for option, seconds in zip(options, times_s, strict=True) if seconds <= slowest_tied_s]
    return tied_options[0]


def _fill_for_serving(role: SizedRole, capacity: Capacity) -> float:
    """Returns the lowest fill that gives an engine an ample cache, or else the lowest at which it fits at all."""
    for contexts in (AMPLE_CONTEXTS, 1):  # A fuller GPU is better than a starved cache.
        for fill in FILLS:
            if least_taken_gb(role, capacity, contexts) <= serving_budget_gb(role, capacity, fill):
                return fill
    return HIGHEST_FILL


def _leanest_counts(counts: Sequence[int]) -> set[int]:
    """Returns the few worker `counts` that could need the least memory on each worker. `counts` are ascending.

    They are the fewest workers, and the most workers that each size of sequence-parallel group allows.
    """
    leanest_counts = {counts[0]}
    for group_size in (1, *SEQUENCE_PARALLEL_SIZES):
        multiples = [count for count in counts if count % group_size == 0]
        if multiples:
            leanest_counts.add(multiples[-1])
    return leanest_counts

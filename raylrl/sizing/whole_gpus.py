"""Sizes one role whose processes have whole GPUs to themselves.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. A *rank* is one worker, or one GPU's part of a replica.

The *plan* chooses each role's *sizes*, which are settings such as its number of workers. A setting is *pinned* if the
user or the task gave it. `role.with_sizes(...)` returns a copy of the role, in which only the settings that are not
pinned have changed. An *option* is such a copy, and the *lean* options are those that take least memory.

A *fill* is the largest share of a GPU's memory that the plan allows itself to use, such as 0.85. `FILLS` run from the
lowest to the highest. `cached_sequences` is the number of full-length sequences that an engine's KV cache must hold.
vLLM's *utilization* is its setting `gpu_memory_utilization`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from raylrl.cluster.hardware import Hardware
from raylrl.sizing.capacity import (
    FILLS,
    HIGHEST_FILL,
    Capacity,
    has_preset_vllm_memory,
    offload_fits_on_host,
)
from raylrl.sizing.engine_options import (
    AMPLE_CACHED_SEQUENCES,
    min_allocated_gb_per_rank,
    possible_tensor_parallel_sizes,
    with_batch_and_cache_within,
)
from raylrl.sizing.learner_options import (
    SEQUENCE_PARALLEL_SIZES,
    lean_learner_options,
    learner_options_by_savings,
    possible_worker_counts,
)
from raylrl.sizing.memory import peak_memory_per_rank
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

    def on_fewest_gpus(self, role: SizedRole, cached_sequences: int, fill: float) -> SizedRole | None:
        """Returns the role with the fewest workers, or the least tensor parallelism, that fit. None if nothing fits."""
        role = role.with_sizes(gpus=1)  # Each rank gets a whole GPU.
        if role.kind == "learner":
            return self._with_fewest_workers(role, fill)
        capacity = self.capacities[str(role)]
        for size in possible_tensor_parallel_sizes(role, capacity, self.hardware):
            option = role.with_sizes(tensor_parallel=size) if role.is_vllm else role
            if _fits_for_serving(option, capacity, cached_sequences, fill):
                return option
        return None

    def with_workers_or_replicas(self, role: SizedRole, count: int) -> SizedRole:
        """Returns a role from `on_fewest_gpus` with `count` workers or replicas, and with all its other sizes."""
        if role.kind == "learner":
            return self._learner_with_workers(role, count)
        role = role.with_sizes(replicas=count)
        capacity = self.capacities[str(role)]
        budget_gb = engine_or_scorer_budget_gb(role, capacity, _fill_for_serving(role, capacity))
        return with_batch_and_cache_within(role, capacity, budget_gb, shares_gpu=False)

    def _with_fewest_workers(self, learner: SizedRole, fill: float) -> SizedRole | None:
        counts = possible_worker_counts(learner, self.hardware.gpus)
        # To try every count on a large cluster is slow, so a few counts first show whether any count can fit.
        if not any(self._can_fit(learner.with_sizes(workers=count), fill) for count in _leanest_counts(counts)):
            return None
        for count in counts:
            option = learner.with_sizes(workers=count)
            if self._can_fit(option, fill):
                return option
        return None

    def _learner_with_workers(self, learner: SizedRole, most_workers: int) -> SizedRole:
        """Returns the learner with its fastest sizes, and with as many workers as fit, up to `most_workers`.

        The lowest fill at which anything fits is used. More workers need not fit where fewer do: at ZeRO stage 0, a
        second worker adds a buffer.
        """
        fewest_workers = learner.workers_or_replicas
        for fill in FILLS:
            for workers in range(most_workers, fewest_workers - 1, -1):
                fastest = self._fastest_learner(learner.with_sizes(workers=workers), fill)
                if fastest:
                    return fastest
        raise AssertionError(f"The {learner} was found to fit with {fewest_workers} workers, and does not.")

    def _fastest_learner(self, learner: SizedRole, fill: float) -> SizedRole | None:
        """Returns the fastest option among those that fit with the fewest savings, or None if no option fits.

        *Savings* are settings that trade time for memory, such as `tiled_mlp`. The options come in one list for each
        set of savings, fewest savings first. Within a list, lower ZeRO stages come first, and so win ties.
        """
        for options in learner_options_by_savings(learner):
            fitting_options = [option for option in options if self._fits(option, fill)]
            if fitting_options:
                return first_tied_for_fastest(fitting_options, lambda option: self.timer.role_time(option).latency_s)
        return None

    def _can_fit(self, learner: SizedRole, fill: float) -> bool:
        """Returns whether any choice of its other sizes makes the learner fit with the workers that it has."""
        return any(self._fits(option, fill) for option in lean_learner_options(learner))

    def _fits(self, learner: SizedRole, fill: float) -> bool:
        capacity = self.capacities[str(learner)]
        fits_on_gpu = peak_memory_per_rank(learner).total_gb <= capacity.allowed_gpu_gb(fill)
        return fits_on_gpu and offload_fits_on_host(learner, capacity)


def whole_gpu_count(roles: Sequence[SizedRole]) -> int:
    """Returns the GPUs that roles with whole GPUs take in all. Of roles in one place, the larger counts."""

    # Roles that never run together, such as a reward model's learner and its scorer, have the same *place*.
    largest_by_place = largest_in_each_place(roles, size_of=lambda role: role.rank_count)
    return sum(role.rank_count for role in largest_by_place.values())


def engine_or_scorer_budget_gb(role: SizedRole, capacity: Capacity, fill: float) -> float:
    """Returns the memory that an engine or a scorer may take on a GPU that it has to itself."""
    if has_preset_vllm_memory(role):
        if fill == HIGHEST_FILL:  # A size that the user has set may fill more of the GPU than a plan would.
            return capacity.allowed_gpu_gb(fill=1)
        return capacity.allowed_gpu_gb(fill)
    # The buffers that receive new weights exist only while the engine is idle, so they may use the memory that `fill`
    # leaves free.
    sync_buffers_gb = peak_memory_per_rank(role).gb_by_part.get("buffers", 0) if role.is_vllm else 0
    return min(capacity.allowed_gpu_gb(fill) + sync_buffers_gb, capacity.allowed_gpu_gb(HIGHEST_FILL))


def first_tied_for_fastest(options: Sequence[Option], seconds_of: Callable[[Option], float]) -> Option:
    """Returns the first of `options` that is as fast as any, as far as the estimate can tell."""
    times_s = [seconds_of(option) for option in options]
    slowest_tied_s = (1 + TIED_SHARE) * min(times_s) + TIED_S
    tied_options = [option for option, seconds in zip(options, times_s, strict=True) if seconds <= slowest_tied_s]
    return tied_options[0]


def _fits_for_serving(role: SizedRole, capacity: Capacity, cached_sequences: int, fill: float) -> bool:
    """Returns whether an engine or a scorer, with its smallest batch, fits on a GPU that it has to itself."""
    least_gb = min_allocated_gb_per_rank(role, capacity, cached_sequences)
    return least_gb <= engine_or_scorer_budget_gb(role, capacity, fill)


def _fill_for_serving(role: SizedRole, capacity: Capacity) -> float:
    """Returns the lowest fill that gives an engine an ample cache, or else the lowest at which it fits at all."""
    for cached_sequences in (AMPLE_CACHED_SEQUENCES, 1):  # A fuller GPU is better than a starved cache.
        for fill in FILLS:
            if _fits_for_serving(role, capacity, cached_sequences, fill):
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

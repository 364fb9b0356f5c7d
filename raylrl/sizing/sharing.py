"""Sizes roles that share a GPU at the same time, each with a fraction of it.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. Here each worker or replica counts as one *process*, which is also called a
*rank*.

The *plan* chooses each role's *sizes*, which are settings such as its number of workers. A setting is *pinned* if the
user or the task gave it. `role.with_sizes(...)` returns a copy of the role, in which only the settings that are not
pinned have changed. A *fill* is the largest share of a GPU's memory that the plan allows itself to use, such as 0.85. A
`Capacity` is the GPU memory and host memory that the hardware offers one role. A process's *allocated* memory is what
it takes, which may be more than it needs: vLLM takes all of its `gpu_memory_utilization`.

A *place* is the room that is reserved for a role. Roles that never run together, such as a reward model's learner and
the scorer that later serves it, use the same place. Mappings by role have `str(role)` as their keys.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raylrl.cluster.placement import ROUNDING_TOLERANCE
from raylrl.sizing.capacity import (
    Capacity,
    allocated_gb_per_rank,
    has_preset_vllm_memory,
    offload_fits_on_host,
)
from raylrl.sizing.engine_memory import longest_sequence_cache_bytes
from raylrl.sizing.engine_options import AMPLE_CACHED_SEQUENCES, min_allocated_gb_per_rank, with_batch_and_cache_within
from raylrl.sizing.learner_options import savings_from_none_to_all
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import SizedRole, largest_in_each_place, place_of
from raylrl.sizing.runtime import runtime_overhead_gb

FRACTION_DECIMALS = 3
FRACTION_STEP = 0.001  # The plan gives out a GPU in thousandths.
ROOM_FOR_OTHERS = 0.05  # A GPU counts as full if pinned fractions leave less of it than this.

# *Savings* are the settings that cut a learner's memory for long sequences, such as `tiled_mlp`. These constants are
# indices into the list that `savings_from_none_to_all` returns.
NO_SAVINGS = 0
CHEAPEST_SAVING = 1
ALL_SAVINGS = -1

RolesOnGpu = list[SizedRole]
"""The processes on one GPU. A role is listed once for each process that it has there."""


@dataclass(frozen=True)
class Level:
    """How far all the sharing roles cut back their memory."""

    checkpointing: bool
    """Whether learners use gradient checkpointing."""
    micro_batch_tokens: int
    cached_sequences: int
    """The number of full-length sequences that an engine's KV cache must hold."""
    savings: int = NO_SAVINGS
    """The index of the savings that a learner uses."""


LEVELS = (  # From the most memory to the least.
    Level(checkpointing=False, micro_batch_tokens=8192, cached_sequences=AMPLE_CACHED_SEQUENCES),
    Level(checkpointing=True, micro_batch_tokens=8192, cached_sequences=AMPLE_CACHED_SEQUENCES),
    Level(checkpointing=True, micro_batch_tokens=4096, cached_sequences=4),
    Level(checkpointing=True, micro_batch_tokens=4096, cached_sequences=2),
    Level(checkpointing=True, micro_batch_tokens=2048, cached_sequences=1),
    Level(checkpointing=True, micro_batch_tokens=1024, cached_sequences=1),
    Level(checkpointing=True, micro_batch_tokens=1024, cached_sequences=1, savings=CHEAPEST_SAVING),
    Level(checkpointing=True, micro_batch_tokens=1024, cached_sequences=1, savings=ALL_SAVINGS),
)


@dataclass(frozen=True)
class SharingOption:
    """The sharing roles at one level."""

    roles: list[SizedRole]
    needed_gb_by_role: dict[str, float]
    """For each role, what one process needs. Roles that use the same place all get the largest of their needs."""


@dataclass(frozen=True)
class SharedGpus:
    """The sharing roles with all their sizes and fractions, and the number of GPUs that they lie on."""

    roles: list[SizedRole]
    gpu_count: int


def has_gpu_fraction(role: SizedRole) -> bool:
    """Returns whether the role has only a fraction of a GPU.

    Before the plan has given out fractions, this is true only of a role whose fraction is pinned.
    """
    return role.gpus_per_rank < 1


def can_share_gpu(role: SizedRole) -> bool:
    """Returns whether the role has a fraction of a GPU, or could be given one."""
    if has_gpu_fraction(role):
        return True
    # NCCL refuses two workers of a learner, or two parts of an engine, on one GPU.
    spans_gpus = role.tensor_parallel > 1 or (role.kind == "learner" and role.workers_or_replicas > 1)
    return not spans_gpus and "gpus" not in role.pinned_settings


def size_sharing_roles(
    roles: Sequence[SizedRole], capacities: Mapping[str, Capacity], fill: float
) -> SharedGpus | None:
    """Returns the roles at the most ample level that fits. Returns None if they overfill a GPU at every level."""
    for option in sharing_options(roles, capacities):
        gpus = pack_onto_shared_gpus(option.roles, option.needed_gb_by_role)
        if all(total_gb_on_gpu(gpu, option.needed_gb_by_role) <= fill * gpu_size_gb(gpu, capacities) for gpu in gpus):
            with_caches = _with_caches(option, gpus, capacities, fill)
            return SharedGpus(_with_fractions(with_caches, gpus), gpu_count=len(gpus))
    return None


def sharing_options(roles: Sequence[SizedRole], capacities: Mapping[str, Capacity]) -> Iterator[SharingOption]:
    """Yields the roles at each level, and then at each level again with the optimiser offloaded to the host.

    An option that would overfill the host's memory is left out.
    """
    for may_offload in (False, True):
        for level in LEVELS:
            option = _at_level(roles, capacities, level, may_offload=may_offload)
            if all(offload_fits_on_host(role, capacities[str(role)]) for role in option.roles):
                yield option


def pack_onto_shared_gpus(roles: Sequence[SizedRole], needed_gb_by_role: Mapping[str, float]) -> list[RolesOnGpu]:
    """Returns the processes on each shared GPU.

    A process with a fraction goes to the first GPU that has that fraction free. The processes that have no fraction yet
    all go together to the emptiest GPU, or to a further GPU if all are full. Memory is not checked here:
    `needed_gb_by_role` serves only to pick the larger of two roles that use the same place.
    """

    def size_of(role: SizedRole) -> tuple[float, float]:
        fraction = role.gpus_per_rank if has_gpu_fraction(role) else 0
        return fraction, needed_gb_by_role[str(role)]

    largest_by_place = largest_in_each_place(roles, size_of)
    processes = []
    for role in roles:
        if largest_by_place[place_of(role)] is role:
            processes.extend([role] * role.workers_or_replicas)

    gpus: list[RolesOnGpu] = []
    processes_without_fraction = []
    for process in processes:
        if has_gpu_fraction(process):
            _add_to_first_gpu_with_room(process, gpus)
        else:
            processes_without_fraction.append(process)

    if processes_without_fraction:
        if all(_claimed_fraction(gpu) > 1 - ROOM_FOR_OTHERS for gpu in gpus):
            gpus.append([])
        emptiest_gpu = min(gpus, key=_claimed_fraction)
        emptiest_gpu.extend(processes_without_fraction)
    return gpus


def with_limits_on_shared_gpus(roles: Sequence[SizedRole], capacities: Mapping[str, Capacity]) -> list[SizedRole]:
    """Returns `roles`, with a `max_gpu_memory_gb` for each that shares its GPU with another process.

    The limit keeps a process out of the memory that the GPU's other processes are planned to take.
    """
    sharing_roles = [role for role in roles if has_gpu_fraction(role)]
    gb_by_role = {str(role): allocated_gb_per_rank(role, capacities[str(role)]) for role in sharing_roles}
    room_gb_by_place: dict[str, float] = {}
    for gpu in pack_onto_shared_gpus(sharing_roles, gb_by_role):
        if len(gpu) == 1:
            continue
        spare_gb = gpu_size_gb(gpu, capacities) - total_gb_on_gpu(gpu, gb_by_role)
        for role in gpu:
            place = place_of(role)
            room_gb = gb_by_role[str(role)] + spare_gb
            # A role with processes on several GPUs has one limit, which must suit the fullest GPU.
            room_gb_by_place[place] = min(room_gb, room_gb_by_place.get(place, math.inf))

    limited_roles = []
    for role in roles:
        if place_of(role) in room_gb_by_place:
            # The limit is on torch's allocator, beside which the runtime, such as the CUDA context, has its own memory.
            limit_gb = room_gb_by_place[place_of(role)] - runtime_overhead_gb(role)
            role = role.with_sizes(max_gpu_memory_gb=round(limit_gb, 1))
        limited_roles.append(role)
    return limited_roles


def gpu_size_gb(gpu: RolesOnGpu, capacities: Mapping[str, Capacity]) -> float:
    """Returns the memory of the GPU that these processes are on, as the smallest that any of them may get."""
    return min(capacities[str(role)].gpu_gb for role in gpu)


def total_gb_on_gpu(gpu: RolesOnGpu, gb_by_role: Mapping[str, float]) -> float:
    """Returns the memory that the processes on one GPU take together."""
    return sum(gb_by_role[str(role)] for role in gpu)


def _add_to_first_gpu_with_room(process: SizedRole, gpus: list[RolesOnGpu]) -> None:
    for gpu in gpus:
        if _claimed_fraction(gpu) + process.gpus_per_rank <= 1 + ROUNDING_TOLERANCE:
            gpu.append(process)
            return
    gpus.append([process])


def _claimed_fraction(gpu: RolesOnGpu) -> float:
    """Returns the sum of the fractions of those processes on the GPU that have one already."""
    return sum(role.gpus_per_rank for role in gpu if has_gpu_fraction(role))


def _at_level(
    roles: Sequence[SizedRole], capacities: Mapping[str, Capacity], level: Level, *, may_offload: bool
) -> SharingOption:
    """Returns the roles at `level`. Learners get their sizes here, and engines get theirs in `_with_caches`."""
    sized_roles = []
    gb_by_role = {}
    for role in roles:
        capacity = capacities[str(role)]
        if role.kind == "learner":
            savings = savings_from_none_to_all(role)[level.savings]
            role = _with_offload_chosen(role, capacity, may_offload=may_offload)
            role = role.with_sizes(
                gradient_checkpointing=level.checkpointing, micro_batch_tokens=level.micro_batch_tokens, **savings
            )
            gb_by_role[str(role)] = peak_memory_per_rank(role).total_gb
        else:
            gb_by_role[str(role)] = min_allocated_gb_per_rank(role, capacity, level.cached_sequences)
        sized_roles.append(role)

    largest_by_place = largest_in_each_place(sized_roles, lambda role: gb_by_role[str(role)])
    needed_gb_by_role = {}
    for role in sized_roles:
        largest_role = largest_by_place[place_of(role)]
        needed_gb_by_role[str(role)] = gb_by_role[str(largest_role)]
    return SharingOption(sized_roles, needed_gb_by_role)


def _with_offload_chosen(learner: SizedRole, capacity: Capacity, *, may_offload: bool) -> SizedRole:
    """Returns the learner with offload if that is pinned, or if it is allowed, possible, and saves GPU memory."""
    with_offload = learner.with_sizes(offload=True, zero=3)  # Only at ZeRO stage 3 do the gradients leave the GPU too.
    if learner.pinned_settings.get("offload"):
        return with_offload
    without_offload = learner.with_sizes(offload=False, zero=0)
    # The user may have pinned ZeRO stage 0, which cannot offload.
    can_offload = with_offload.model_settings.learner.zero > 0 and offload_fits_on_host(with_offload, capacity)
    if not may_offload or not can_offload:
        return without_offload
    saves_memory = peak_memory_per_rank(with_offload).total_gb < peak_memory_per_rank(without_offload).total_gb
    return with_offload if saves_memory else without_offload


def _with_caches(
    option: SharingOption, gpus: list[RolesOnGpu], capacities: Mapping[str, Capacity], fill: float
) -> SharingOption:
    """Returns `option` with each GPU's spare memory given to its engines' caches, for equally many tokens each."""
    needed_gb_by_role = dict(option.needed_gb_by_role)
    all_engines = [role for role in option.roles if role.kind == "engines"]
    # Engines whose settings fix their memory go first, so that the other engines can divide what is left.
    all_engines.sort(key=has_preset_vllm_memory, reverse=True)
    # This is each engine's KV cache for one token. An engine is removed from the table once it is sized, so that it
    # gets no share of the remaining spare memory.
    bytes_per_token = {
        str(engines): longest_sequence_cache_bytes(engines) / engines.max_sequence_tokens for engines in all_engines
    }

    sized_engines = {}
    for engines in all_engines:
        name = str(engines)
        extra_gb_on_each_gpu = []
        for gpu in gpus:
            names_on_gpu = [str(role) for role in gpu]
            if name in names_on_gpu:
                spare_gb = _usable_gb(gpu, capacities, fill) - total_gb_on_gpu(gpu, needed_gb_by_role)
                gpu_bytes_per_token = sum(bytes_per_token.get(name_on_gpu, 0) for name_on_gpu in names_on_gpu)
                extra_gb_on_each_gpu.append(max(spare_gb, 0) * bytes_per_token[name] / gpu_bytes_per_token)

        budget_gb = needed_gb_by_role[name] + min(extra_gb_on_each_gpu)  # All replicas have the same size.
        sized_engines[name] = with_batch_and_cache_within(engines, capacities[name], budget_gb, shares_gpu=True)
        needed_gb_by_role[name] = allocated_gb_per_rank(sized_engines[name], capacities[name])
        del bytes_per_token[name]

    roles = [sized_engines.get(str(role), role) for role in option.roles]
    return SharingOption(roles, needed_gb_by_role)


def _usable_gb(gpu: RolesOnGpu, capacities: Mapping[str, Capacity], fill: float) -> float:
    """Returns the memory that the GPU's processes may grow into.

    If all of them have pinned fractions, the rest of the GPU is left for another job, or for further replicas.
    """
    are_all_pinned = all(has_gpu_fraction(role) for role in gpu)
    usable_fraction = _claimed_fraction(gpu) if are_all_pinned else 1
    return usable_fraction * fill * gpu_size_gb(gpu, capacities)


def _with_fractions(option: SharingOption, gpus: list[RolesOnGpu]) -> list[SizedRole]:
    """Returns the option's roles, each with its fraction of a GPU.

    Ray adds up the fractions on a GPU, but does not limit a process to its fraction. Each fraction is made proportional
    to its role's memory, so that Ray's accounting reflects how the GPU is really used.
    """
    # A role takes over the pinned fraction of another role that has the same place.
    fraction_by_place = {place_of(role): role.gpus_per_rank for role in option.roles if has_gpu_fraction(role)}
    for gpu in gpus:
        roles_without_fraction = [role for role in gpu if not has_gpu_fraction(role)]
        # One thousandth is held back for each role, so that the fractions still fit once they are rounded up.
        free_fraction = 1 - _claimed_fraction(gpu) - FRACTION_STEP * len(roles_without_fraction)
        all_needed_gb = total_gb_on_gpu(roles_without_fraction, option.needed_gb_by_role)
        for role in roles_without_fraction:
            exact_fraction = free_fraction * option.needed_gb_by_role[str(role)] / all_needed_gb
            steps = math.ceil(exact_fraction / FRACTION_STEP)
            fraction_by_place[place_of(role)] = round(steps * FRACTION_STEP, FRACTION_DECIMALS)
    return [role.with_sizes(gpus=fraction_by_place[place_of(role)]) for role in option.roles]

"""Sizes roles that *take turns* on the same GPUs, as they do under the setting `colocate`.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner". A
*rank* is one worker, or one GPU's part of a replica. Between its turns a role *sleeps*: its tensors wait in host
memory, and only its runtime overhead, such as its CUDA context, stays on the GPU. So each role is planned as if it had
all the GPUs to itself, less what the sleeping roles keep on them.

A role's *sizes* are settings such as its number of workers, and a `Planner` searches for them. A setting is *pinned* if
the user or the task gave it, so that the plan may not change it. A `Capacity` is the GPU memory and host memory that
the hardware offers one role.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raylrl.cluster.gpu_memory import GB
from raylrl.errors import UsageError
from raylrl.sizing.capacity import Capacity, has_preset_vllm_memory
from raylrl.sizing.learner_memory import offloaded_bytes_per_worker
from raylrl.sizing.memory import bytes_moved_on_sleep, peak_memory_per_rank
from raylrl.sizing.proposal import Planner
from raylrl.sizing.refusal import describe_why_nothing_fits
from raylrl.sizing.roles import SizedRole, place_of
from raylrl.sizing.runtime import runtime_overhead_gb
from raylrl.sizing.sharing import has_gpu_fraction


def size_roles_for_turns(planner: Planner) -> list[SizedRole]:
    """Returns the planner's roles with all their sizes. Raises a `UsageError` if they cannot take turns."""
    for role in planner.roles:
        if has_gpu_fraction(role):
            raise UsageError(
                f"Roles that take turns have whole GPUs. Unset {role.settings_key}.gpus, or set colocate=false."
            )

    gpus = planner.hardware.gpus
    while True:
        sized_roles = _each_sized_alone(planner, gpus)
        # GPUs are reserved in blocks, whose size every role's tensor parallelism must divide. If some GPUs would be
        # left over, the roles are sized again without those GPUs.
        gpus_per_block = math.lcm(*[role.tensor_parallel for role in sized_roles])
        leftover_gpus = gpus % gpus_per_block
        if not leftover_gpus or gpus < gpus_per_block:
            break
        gpus -= leftover_gpus

    shortfall = describe_host_shortfall_in_turns(sized_roles, planner.capacities)
    if shortfall:
        raise UsageError(shortfall)
    return sized_roles


def gpu_gb_kept_by_sleeping_roles(role: SizedRole, all_roles: Sequence[SizedRole]) -> float:
    """Returns what the sleeping roles keep on a GPU during the turn of `role`.

    Roles that never exist at the same time, such as a reward model's learner and the scorer that later serves it, have
    the same *place*. Each place is counted once.
    """
    runtime_gb_by_place = {}
    for other_role in all_roles:
        if place_of(other_role) != place_of(role):
            runtime_gb_by_place[place_of(other_role)] = runtime_overhead_gb(other_role)
    return sum(runtime_gb_by_place.values())


def sleeping_host_gb_per_node(roles: Sequence[SizedRole], capacities: Mapping[str, Capacity]) -> float:
    """Returns the host memory that `roles` take on the fullest node.

    Awake roles count too, because torch keeps the page-locked host memory that a role has slept in, for reuse.
    """
    total_bytes = 0.0
    for role in roles:
        rank_bytes = bytes_moved_on_sleep(role)
        if role.kind == "learner":
            rank_bytes += offloaded_bytes_per_worker(role)  # Its optimizer's state or activations, if offloaded.
        ranks_on_node = min(role.rank_count, capacities[str(role)].gpus_per_node)
        total_bytes += rank_bytes * ranks_on_node
    return total_bytes / GB


def describe_host_shortfall_in_turns(roles: Sequence[SizedRole], capacities: Mapping[str, Capacity]) -> str | None:
    """Returns an error message if a node's host memory is too small for `roles` to sleep in, and otherwise None."""
    needed_gb = sleeping_host_gb_per_node(roles, capacities)
    allowed_gb = min(capacities[str(role)].host_gb_for_all_roles for role in roles)
    if needed_gb <= allowed_gb:
        return None
    return (
        f"Roles that take turns would sleep in {needed_gb:.1f} GB of a node's host memory, "
        f"{needed_gb - allowed_gb:.1f} more than the {allowed_gb:.1f} that they may fill. "
        "Use nodes with more memory, or set colocate=false."
    )


def _each_sized_alone(planner: Planner, gpus: int) -> list[SizedRole]:
    """Returns each of the planner's roles with its sizes for a turn on up to `gpus`."""
    sized_roles = []
    learners_by_model: dict[str, SizedRole] = {}
    for role in planner.roles:  # A model's learner comes before its engines.
        sized_role = _sized_alone(planner, role, gpus, learner=learners_by_model.get(role.model_name))
        sized_roles.append(sized_role)
        if role.kind == "learner":
            learners_by_model[role.model_name] = sized_role
    return sized_roles


def _sized_alone(planner: Planner, role: SizedRole, gpus: int, learner: SizedRole | None) -> SizedRole:
    """Returns `role` with its sizes for up to `gpus`. `learner` is the same model's sized learner, if any."""
    held_gb = gpu_gb_kept_by_sleeping_roles(role, planner.roles)
    held_during_sync_gb = held_gb
    if learner and role.is_policy:
        if "replicas" not in role.pinned_settings:  # A policy's engines use the same GPUs as its learner.
            gpus = learner.workers_or_replicas  # Each of the learner's workers has one GPU.
        if not role.shape.uses_lora and not has_preset_vllm_memory(role):
            # While the learner sends its new weights to the engines, a GPU holds the weights of both. Under LoRA only a
            # small adapter is sent, and engines whose memory the user has set are taken as they are.
            held_during_sync_gb += peak_memory_per_rank(learner).gb_by_part["weights"]

    # The role must fit while the learner sends weights. But its KV cache is sized for its own turn, when there is
    # more room. So the smallest role that fits during a sync is then grown to all the GPUs that it can use.
    sync_planner = _planner_for_one(planner, role, gpus, held_during_sync_gb)
    smallest_role = sync_planner.only_role_on_fewest_gpus()
    if not smallest_role:
        raise UsageError(describe_why_nothing_fits(sync_planner))
    return _planner_for_one(planner, role, gpus, held_gb).with_spare_gpus(smallest_role)


def _planner_for_one(planner: Planner, role: SizedRole, gpus: int, held_gb: float) -> Planner:
    """Returns a planner for `role` alone on `gpus`, on each of which other roles hold `held_gb`."""
    capacity = replace(planner.capacities[str(role)], gpu_gb_held_by_others=held_gb)
    hardware = replace(planner.hardware, gpus=gpus)
    return replace(planner, roles=[role], hardware=hardware, capacities_override={str(role): capacity})

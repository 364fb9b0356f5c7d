"""Sizes for roles that take turns: each is planned as if it had all the GPUs, less what sleeping roles keep on them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raylrl.cluster.gpu_memory import GB
from raylrl.errors import UsageError
from raylrl.sizing.memory import estimate_of, host_bytes, runtime_bytes, sleeping_bytes
from raylrl.sizing.options import Capacity, has_pinned_memory
from raylrl.sizing.proposal import Planner
from raylrl.sizing.refusal import refusal
from raylrl.sizing.roles import Role, place_of
from raylrl.sizing.sharing import must_share


def sized_for_turns(planner: Planner) -> list[Role]:
    """The roles with all their sizes. Raises if they do not fit."""
    if fraction := next(filter(must_share, planner.roles), None):
        raise UsageError(f"Roles that take turns have whole GPUs. Unset {fraction.key}.gpus, or set colocate=false.")
    gpus = planner.hardware.gpus
    while True:
        sized: dict[str, Role] = {}
        for role in planner.roles:  # A model's learner comes before its engines.
            sized[str(role)] = _alone(planner, role, gpus, sized.get(f"{role.name} learner"))
        width = math.lcm(*(it.width for it in sized.values()))  # The cards are held so many at a time.
        if not gpus % width or gpus < width:
            break
        gpus -= gpus % width
    if fault := host_fault_in_turns(list(sized.values()), planner.capacities):
        raise UsageError(fault)
    return list(sized.values())


def kept_by_others_gb(role: Role, roles: Sequence[Role]) -> float:
    """A process that sleeps keeps its runtime, such as its CUDA context."""
    return sum({place_of(it): runtime_bytes(it) for it in roles if place_of(it) != place_of(role)}.values()) / GB


def sleeping_gb(roles: Sequence[Role], capacities: Mapping[str, Capacity]) -> float:
    """The host memory that they take on the fullest node. Each keeps its room there, also while it is awake."""
    total = 0.0
    for role in roles:
        offloaded = host_bytes(role) if role.kind == "learner" else 0
        processes = min(role.processes * role.width, capacities[str(role)].gpus_per_node)
        total += (sleeping_bytes(role) + offloaded) * processes
    return total / GB


def host_fault_in_turns(roles: Sequence[Role], capacities: Mapping[str, Capacity]) -> str | None:
    gb, allowed = sleeping_gb(roles, capacities), min(capacities[str(it)].whole_host_gb for it in roles)
    if gb <= allowed:
        return None
    return (
        f"Roles that take turns would sleep in {gb:.1f} GB of a node's host memory, {gb - allowed:.1f} more than the "
        f"{allowed:.1f} that they may fill. Use nodes with more memory, or set colocate=false."
    )


def _alone(planner: Planner, role: Role, gpus: int, learner: Role | None) -> Role:
    def with_held(gb: float) -> Planner:
        capacities = {str(role): replace(planner.capacities[str(role)], held_gb=gb)}
        return replace(planner, roles=[role], hardware=replace(planner.hardware, gpus=gpus), given=capacities)

    held_gb = in_sync_gb = kept_by_others_gb(role, planner.roles)
    if learner and role.is_policy:
        gpus = gpus if "replicas" in role.pinned else learner.processes  # Its engines lie on its learner's cards.
        if not (role.shape.is_adapted or has_pinned_memory(role)):  # In a sync, the card holds both sets of weights.
            in_sync_gb += estimate_of(learner).parts["weights"]
    in_sync = with_held(in_sync_gb)
    if not (least := in_sync.least_alone()):
        raise UsageError(refusal(in_sync))
    return with_held(held_gb).with_spare_gpus([least], [], 0)[0]

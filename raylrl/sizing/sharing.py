"""Puts several roles on one GPU, by fractions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from raylrl.cluster.gpu_memory import GB
from raylrl.cluster.placement import SLACK
from raylrl.sizing.memory import context_cache_bytes, estimate_of, runtime_bytes
from raylrl.sizing.options import (
    CACHED_CONTEXTS,
    Capacity,
    activation_savings,
    has_pinned_memory,
    least_gb,
    offloaded_gb,
    serving_within,
    taken_gb,
)
from raylrl.sizing.roles import Role, place_of

# From ample to least: whether learners checkpoint, their token budget, the full sequences in an engine's cache, and
# which of a learner's `activation_savings` it has.
LEVELS = (
    (False, 8192, CACHED_CONTEXTS, 0),
    (True, 8192, CACHED_CONTEXTS, 0),
    (True, 4096, 4, 0),
    (True, 4096, 2, 0),
    (True, 2048, 1, 0),
    (True, 1024, 1, 0),
    (True, 1024, 1, 1),
    (True, 1024, 1, -1),
)
LEAST_FRACTION = 0.001
ROOM_FOR_OTHERS = 0.05  # A GPU of which pinned fractions leave less is full.

RolesOnGpu = list[Role]
"""The processes on one GPU, a role as often as it has one there."""


def must_share(role: Role) -> bool:
    return role.gpus < 1


def may_share(role: Role) -> bool:
    """NCCL refuses two workers of a learner, or two parts of an engine, on one GPU."""
    is_spread = role.width > 1 or (role.kind == "learner" and role.processes > 1)
    return must_share(role) or not ("gpus" in role.pinned or is_spread)


def shared(roles: Sequence[Role], capacities: Mapping[str, Capacity], fill: float) -> tuple[list[Role], int] | None:
    """The roles with their sizes and fractions, and the GPUs that they lie on. None if they overfill one."""
    for sized, needs in shared_options(roles, capacities):
        cards = packed(sized, needs)
        if all(sum(needs[str(it)] for it in card) <= fill * card_gb(card, capacities) for card in cards):
            return _with_fractions(_with_caches(sized, needs, cards, capacities, fill), needs, cards), len(cards)
    return None


def shared_options(
    roles: Sequence[Role], capacities: Mapping[str, Capacity]
) -> Iterator[tuple[list[Role], dict[str, float]]]:
    """Cheapest first, each with the GB that a process needs in each role's place. Offload comes last."""
    for offload, (checkpointing, tokens, contexts, savings) in product((False, True), LEVELS):
        sized, needs = [], {}
        for role in roles:
            capacity = capacities[str(role)]
            if role.kind == "learner":
                role = _learner(role, capacity, offload).sized(
                    gradient_checkpointing=checkpointing, micro_batch_tokens=tokens, **activation_savings(role)[savings]
                )
            needs[str(role)] = estimate_of(role).gb if role.kind == "learner" else least_gb(role, capacity, contexts)
            sized.append(role)
        if all(offloaded_gb(it, capacities[str(it)]) <= capacities[str(it)].host_gb for it in sized):
            by_place = {place_of(it): needs[str(it)] for it in sorted(sized, key=lambda it: needs[str(it)])}
            yield sized, {str(it): by_place[place_of(it)] for it in sized}


def packed(roles: Sequence[Role], needs: Mapping[str, float]) -> list[RolesOnGpu]:
    """Each pinned fraction goes to the first GPU that has it free, and all other roles to the emptiest."""
    largest = {
        place_of(it): it for it in sorted(roles, key=lambda it: (it.gpus if must_share(it) else 0, needs[str(it)]))
    }
    processes = [it for it in roles if largest[place_of(it)] is it for _ in range(it.processes)]
    cards: list[RolesOnGpu] = []
    for role in filter(must_share, processes):
        if home := next((it for it in cards if _pinned_fraction(it) + role.gpus <= 1 + SLACK), None):
            home.append(role)
        else:
            cards.append([role])
    if others := [it for it in processes if not must_share(it)]:
        if all(_pinned_fraction(it) > 1 - ROOM_FOR_OTHERS for it in cards):
            cards.append([])
        min(cards, key=_pinned_fraction).extend(others)
    return cards


def with_memory_limits(roles: Sequence[Role], capacities: Mapping[str, Capacity]) -> list[Role]:
    """Keeps each process on a shared GPU out of the memory that the GPU's other processes are planned to take."""
    sharing = [role for role in roles if must_share(role)]
    taken = {str(role): taken_gb(role, capacities[str(role)]) for role in sharing}
    room_gb: dict[str, float] = {}
    for card in packed(sharing, taken):
        spare_gb = card_gb(card, capacities) - sum(taken[str(role)] for role in card)
        if len(card) == 1:
            continue
        for role in card:
            place = place_of(role)
            room_gb[place] = min(taken[str(role)] + spare_gb, room_gb.get(place, math.inf))
    limited = []
    for role in roles:
        if place_of(role) in room_gb:  # The limit is on torch's allocator, beside which the runtime has its own memory.
            role = role.sized(max_gpu_memory_gb=round(room_gb[place_of(role)] - runtime_bytes(role) / GB, 1))
        limited.append(role)
    return limited


def card_gb(card: RolesOnGpu, capacities: Mapping[str, Capacity]) -> float:
    return min(capacities[str(it)].card_gb for it in card)


def _learner(role: Role, capacity: Capacity, may_offload: bool) -> Role:
    offloaded = role.sized(offload=True, zero=3)
    if role.pinned.get("offload"):
        return offloaded
    kept = role.sized(offload=False, zero=0)
    is_possible = offloaded.model.learner.zero and offloaded_gb(offloaded, capacity) <= capacity.host_gb
    return offloaded if may_offload and is_possible and estimate_of(offloaded).gb < estimate_of(kept).gb else kept


def _pinned_fraction(card: RolesOnGpu) -> float:
    return sum(it.gpus for it in card if must_share(it))


def _with_caches(
    roles: Sequence[Role],
    needs: dict[str, float],
    cards: list[RolesOnGpu],
    capacities: Mapping[str, Capacity],
    fill: float,
) -> list[Role]:
    """Gives a GPU's spare memory to its engines, for as many tokens each, and updates `needs` to match."""
    waiting = sorted((it for it in roles if it.kind == "engines"), key=lambda it: not has_pinned_memory(it))
    sized = {}
    while waiting:
        weights = {str(it): context_cache_bytes(it) / it.context for it in waiting}
        role, extras = waiting.pop(0), []
        for card in (it for it in cards if str(role) in map(str, it)):
            # What pinned fractions leave unclaimed may go to another job, or to a pool that grows.
            claimed = _pinned_fraction(card) if all(map(must_share, card)) else 1
            spare = claimed * fill * card_gb(card, capacities) - sum(needs[str(it)] for it in card)
            extras.append(max(spare, 0) * weights[str(role)] / sum(weights.get(str(it), 0) for it in card))
        capacity = capacities[str(role)]
        sized[str(role)] = serving_within(role, capacity, needs[str(role)] + min(extras), is_shared=True)
        needs[str(role)] = taken_gb(sized[str(role)], capacity)
    return [sized.get(str(it), it) for it in roles]


def _with_fractions(roles: Sequence[Role], needs: Mapping[str, float], cards: list[RolesOnGpu]) -> list[Role]:
    """Ray counts fractions and enforces none. They follow memory, so that Ray's view of a GPU means something."""
    fractions = {}
    for card in cards:
        free, left = [it for it in card if not must_share(it)], 1 - _pinned_fraction(card)
        for role in free:
            exact = (left - LEAST_FRACTION * len(free)) * needs[str(role)] / sum(needs[str(it)] for it in free)
            fractions[place_of(role)] = round(math.ceil(exact / LEAST_FRACTION) * LEAST_FRACTION, 3)
    fractions = {place_of(it): it.gpus for it in roles if must_share(it)} | fractions
    return [it.sized(gpus=fractions[place_of(it)]) for it in roles]

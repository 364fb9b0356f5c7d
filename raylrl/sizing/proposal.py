"""Shares GPUs among a job's roles, and picks the cheapest sizes under which each fits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

from raylrl.cluster.hardware import Hardware
from raylrl.cluster.resources import Resources
from raylrl.sizing.memory import estimate_of
from raylrl.sizing.options import (
    CACHED_CONTEXTS,
    FILLS,
    MAX_UTILIZATION,
    SEQUENCE_PARALLEL,
    Capacity,
    capacities_of,
    has_pinned_memory,
    learner_options,
    least_gb,
    offloaded_gb,
    serving_within,
    widths,
)
from raylrl.sizing.roles import Role, place_of
from raylrl.sizing.sharing import may_share, must_share, shared

# From ample to least: the full sequences in an engine's cache, and the share of a GPU to fill.
TIERS = ((CACHED_CONTEXTS, FILLS[0]), (1, FILLS[0]), (1, FILLS[-1]))

Counts = dict[str, int]
"""Workers or replicas, by role."""


@dataclass
class Planner:
    roles: list[Role]
    """The roles on GPUs."""
    work: Mapping[str, float]
    hardware: Hardware
    others: Sequence[Resources] = ()
    """The resources of the roles without a GPU, which need room on the same nodes."""
    given: Mapping[str, Capacity] | None = None
    """The roles' capacities, if they are not simply the hardware's."""
    unplaced: str | None = None
    """Why the first proposal that the GPUs could hold found no room on the nodes."""

    @cached_property
    def capacities(self) -> Mapping[str, Capacity]:
        return self.given or capacities_of(self.roles, self.hardware)

    @cached_property
    def least(self) -> list[dict[str, Role | None]]:
        """For each tier, each role on the fewest whole GPUs. One that misses a tier is as in the next that it meets."""
        found: list[dict[str, Role | None]] = [{str(it): None for it in self.roles}]
        for contexts, fill in reversed(TIERS):
            found.append({str(it): self._least(it, contexts, fill) or found[-1][str(it)] for it in self.roles})
        return found[:0:-1]

    def propose(self) -> list[Role] | None:
        """The roles with all their sizes. None if they do not fit."""
        for fill, sharing in product(FILLS, self.sharing_choices()):
            if not (on_shared := shared(sharing, self.capacities, fill)):
                continue
            (sharing, cards), names = on_shared, set(map(str, sharing))
            for least in self.least:
                alone = [it for name, it in least.items() if it and name not in names]
                if len(alone) + len(names) < len(least) or claimed(alone) + cards > self.hardware.gpus:
                    continue
                if lack := self._shortfall([*alone, *sharing], {}):
                    self.unplaced = self.unplaced or lack
                    continue
                sized = {str(it): it for it in (*self.with_spare_gpus(alone, sharing, cards), *sharing)}
                return [sized[str(it)] for it in self.roles]
        return None

    def least_alone(self) -> Role | None:
        """Its only role, on the fewest whole GPUs. None if those are more than there are."""
        options = (role for least in self.least for role in least.values() if role)
        return next(
            (it for it in options if claimed([it]) <= self.hardware.gpus and not self._shortfall([it], {})), None
        )

    def sharing_choices(self) -> Iterator[list[Role]]:
        """Who shares a GPU: as few as will do, and of those the least busy. A policy's roles stay alike if they can.

        Engines take weights by broadcast only if both they and their learner have whole GPUs.
        """
        forced = [it for it in self.roles if must_share(it)]
        free = [it for it in self.roles if may_share(it) and not must_share(it)]
        places = list(dict.fromkeys(map(place_of, free)))
        # Over several nodes, Ray could put each fraction on a GPU of its own, and leave none whole.
        sizes = range(len(places) + 1) if self.hardware.is_one_node else sorted({0, len(places)})

        def cost(roles: list[Role]) -> tuple[int, int, float]:
            of_policies = [it.name for it in roles if it.is_policy]
            split = sum(of_policies.count(it) == 1 for it in of_policies)
            return split, len(of_policies), sum(self.work[str(it)] for it in roles)

        for size in sizes:
            choices = (forced + [it for it in free if place_of(it) in some] for some in combinations(places, size))
            for roles in sorted(choices, key=cost):
                whole = {place_of(it) for it in self.roles} - set(map(place_of, roles))
                if len(whole) + bool(roles) <= self.hardware.gpus:
                    yield roles

    def _least(self, role: Role, contexts: int, fill: float) -> Role | None:
        role, capacity = role.sized(gpus=1), self.capacities[str(role)]
        if role.kind == "learner":
            counts = worker_counts(role, self.hardware.gpus)
            # Between them, these have the least memory for each worker: the most shards, or the widest split.
            leanest = {counts[0], *(it for parts in (1, *SEQUENCE_PARALLEL) for it in _last_multiple(counts, parts))}
            if not any(self._learner(role.sized(workers=it), fill, only_lean=True) for it in leanest):
                return None
            groups = (role.sized(workers=it) for it in counts)
            return next(it for it in groups if self._learner(it, fill, only_lean=True))
        options = [
            role.sized(tensor_parallel=it) if role.is_vllm else role for it in widths(role, capacity, self.hardware)
        ]
        return next((it for it in options if least_gb(it, capacity, contexts) <= budget_gb(it, capacity, fill)), None)

    def _learner(self, role: Role, fill: float, *, only_lean: bool = False) -> Role | None:
        capacity, options = self.capacities[str(role)], learner_options(role, only_lean=only_lean)
        fitting = (it for it in options if estimate_of(it).gb <= capacity.room_gb(fill))
        return next((it for it in fitting if offloaded_gb(it, capacity) <= capacity.host_gb), None)

    def _sized(self, role: Role, count: int) -> Role:
        if role.kind == "learner":
            # More workers need not fit where fewer do: at stage 0, the second adds a buffer.
            choices = product(FILLS, range(count, role.processes - 1, -1))
            return next(filter(None, (self._learner(role.sized(workers=it), fill) for fill, it in choices)))
        role, capacity = role.sized(replicas=count), self.capacities[str(role)]
        fill = next(it for it in FILLS if least_gb(role, capacity) <= budget_gb(role, capacity, it))
        return serving_within(role, capacity, capacity.room_gb(min(fill, MAX_UTILIZATION)), is_shared=False)

    def with_spare_gpus(self, alone: list[Role], sharing: list[Role], cards: int) -> list[Role]:
        """Nodes may not hold all that their GPUs add up to. Checking that at every step is slow, so it comes second."""
        gpus = self.hardware.gpus - cards
        counts = self._grown(alone, gpus, None)
        if self._shortfall([*alone, *sharing], counts):
            counts = self._grown(alone, gpus, sharing)
        return [self._sized(it, counts[str(it)]) for it in alone]

    def _grown(self, roles: list[Role], gpus: int, beside: list[Role] | None) -> Counts:
        """A worker or a replica at a time, to the role with the most work for each of its GPUs."""
        counts, spare = {str(it): it.processes for it in roles}, gpus - claimed(roles)
        takers = [it for it in roles if self.work[str(it)]]
        while takers:
            role = max(takers, key=lambda it: self.work[str(it)] / (counts[str(it)] * it.width))
            added = role.model.learner.sequence_parallel if role.kind == "learner" else 1
            more = counts | {str(role): counts[str(role)] + added}
            is_open = added * role.width <= spare and more[str(role)] <= self._most_processes(role)
            if is_open and (beside is None or not self._shortfall([*roles, *beside], more)):
                counts, spare = more, spare - added * role.width
            else:
                takers = [it for it in takers if it is not role]
        return counts

    def _most_processes(self, role: Role) -> int:
        """Any more would idle: a worker needs a reply to learn from, and a policy's group stays on one engine."""
        settings, batch = role.settings, role.settings.batch
        if role.kind == "learner":
            return role.processes if "workers" in role.pinned else batch.prompts * batch.group_size // batch.minibatches
        if "replicas" in role.pinned:  # What an elastic pool is given stays free for it to grow into.
            return role.model.max_replicas
        episodes = settings.rollout.concurrency
        if any(it.is_policy for it in self.roles):
            episodes = min(episodes, batch.prompts * (settings.staleness + 1))
        return episodes * (1 if role.is_policy else batch.group_size)

    def _shortfall(self, roles: Sequence[Role], counts: Counts) -> str | None:
        at_once = {place_of(it): it for it in sorted(roles, key=lambda it: it.gpus * it.processes)}
        resources = [replace(it.resources, count=counts.get(str(it), it.processes)) for it in at_once.values()]
        return self.hardware.shortfall([*resources, *self.others])


def worker_counts(role: Role, gpus: int) -> Sequence[int]:
    """Those that a learner could have, fewest first."""
    parts = role.model.learner.sequence_parallel
    return [role.processes] if "workers" in role.pinned else range(parts, max(gpus, parts) + 1, parts)


def _last_multiple(counts: Sequence[int], parts: int) -> list[int]:
    return [it for it in counts if not it % parts][-1:]


def claimed(roles: Sequence[Role]) -> int:
    """The GPUs of roles that have whole ones."""
    by_place = {place_of(it): it.processes * it.width for it in sorted(roles, key=lambda it: it.processes * it.width)}
    return sum(by_place.values())


def budget_gb(role: Role, capacity: Capacity, fill: float) -> float:
    """For an engine or a scorer with a GPU to itself."""
    if has_pinned_memory(role):  # The user's own figure may go closer to the brim than a plan would.
        return capacity.room_gb(1 if fill == FILLS[-1] else fill)
    return capacity.room_gb(min(fill, MAX_UTILIZATION) if role.is_vllm else fill)

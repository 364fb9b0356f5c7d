"""Shares GPUs among a job's roles, and picks the sizes under which each fits and a step is fastest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product
from typing import TypeVar

from raylrl.cluster.hardware import Hardware
from raylrl.cluster.resources import Resources
from raylrl.sizing.memory import estimate_of
from raylrl.sizing.options import (
    CACHED_CONTEXTS,
    FILLS,
    SEQUENCE_PARALLEL,
    Capacity,
    capacities_of,
    has_pinned_memory,
    learner_options,
    learner_options_by_savings,
    least_gb,
    offloaded_gb,
    serving_within,
    widths,
)
from raylrl.sizing.roles import Role, place_of
from raylrl.sizing.sharing import may_share, must_share, shared
from raylrl.sizing.step_time import RoleTime, StepTimer
from raylrl.sizing.work import Work, minibatches

# From ample to least: the full sequences in an engine's cache, and the share of a GPU to fill.
TIERS = ((CACHED_CONTEXTS, FILLS[0]), (1, FILLS[0]), (1, FILLS[-1]))
# The estimate cannot tell apart two times that differ by less than this share and these seconds together.
TIED_SHARE, TIED_S = 0.1, 0.25
GROWTH = 8  # A large role grows by an eighth at a time, which keeps the plan for a large cluster quick.

Counts = dict[str, int]
"""Workers or replicas, by role."""
Option = TypeVar("Option")


@dataclass
class Planner:
    roles: list[Role]
    """The roles on GPUs."""
    work: Work
    hardware: Hardware
    others: Sequence[Resources] = ()
    """The resources of the roles without a GPU, which need room on the same nodes."""
    given: Mapping[str, Capacity] | None = None
    """The roles' capacities, if they are not simply the hardware's."""
    unplaced: str | None = None
    """Why the first proposal that the GPUs could hold found no room on the nodes."""
    _timed: dict[tuple[str, int, int], tuple[Role, RoleTime]] = field(default_factory=dict, init=False)
    """Each role with its sizes and its time, by its name, its width and its count."""

    @cached_property
    def capacities(self) -> Mapping[str, Capacity]:
        return self.given or capacities_of(self.roles, self.hardware)

    @cached_property
    def timer(self) -> StepTimer:
        return StepTimer(self.capacities, self.work)

    @cached_property
    def least(self) -> list[dict[str, Role | None]]:
        """For each tier, each role on the fewest whole GPUs. One that misses a tier is as in the next that it meets."""
        found: list[dict[str, Role | None]] = [{str(it): None for it in self.roles}]
        for contexts, fill in reversed(TIERS):
            found.append({str(it): self._least(it, contexts, fill) or found[-1][str(it)] for it in self.roles})
        return found[:0:-1]

    def propose(self) -> list[Role] | None:
        """The roles with all their sizes. As few share a GPU as will do. None if they do not fit."""
        for fill, choices in product(FILLS, self._sharing_choices()):
            proposals = [roles for sharing in choices if (roles := self._proposal(sharing, fill))]
            if proposals:
                return _first_of_fastest(sorted(proposals, key=self._sharing_s), self.timer.step_s)
        return None

    def _sharing_s(self, roles: list[Role]) -> float:
        """How busy the roles that share a GPU are."""
        return sum(self.timer.role_time(role).alone_s for role in roles if must_share(role))

    def _proposal(self, sharing: list[Role], fill: float) -> list[Role] | None:
        """The roles with all their sizes, if those in `sharing` share GPUs and the others have whole ones."""
        if not (on_shared := shared(sharing, self.capacities, fill)):
            return None
        sharing, cards = on_shared
        names = set(map(str, sharing))
        for least in self.least:
            alone = [role for name, role in least.items() if role and name not in names]
            if len(alone) + len(names) < len(least) or claimed(alone) + cards > self.hardware.gpus:
                continue
            if lack := self._shortfall([*alone, *sharing], {}):
                self.unplaced = self.unplaced or lack
                continue
            sized = {str(role): role for role in (*self.with_spare_gpus(alone, sharing, cards), *sharing)}
            return [sized[str(role)] for role in self.roles]
        return None

    def least_alone(self) -> Role | None:
        """Its only role, on the fewest whole GPUs. None if those are more than there are."""
        for least in self.least:
            (role,) = least.values()
            if not role or claimed([role]) > self.hardware.gpus:
                continue
            if not (lack := self._shortfall([role], {})):
                return role
            self.unplaced = self.unplaced or lack
        return None

    def _sharing_choices(self) -> Iterator[list[list[Role]]]:
        """For each number of roles that could share a GPU, fewest first, every choice of that many."""
        forced = [role for role in self.roles if must_share(role)]
        free = [role for role in self.roles if may_share(role) and not must_share(role)]
        places = list(dict.fromkeys(map(place_of, free)))
        # Over several nodes, Ray could put each fraction on a GPU of its own, and leave none whole.
        sizes = range(len(places) + 1) if self.hardware.is_one_node else sorted({0, len(places)})
        for size in sizes:
            choices = []
            for chosen in combinations(places, size):
                sharing = forced + [role for role in free if place_of(role) in chosen]
                whole = set(map(place_of, self.roles)) - set(map(place_of, sharing))
                if len(whole) + bool(sharing) <= self.hardware.gpus:
                    choices.append(sharing)
            yield choices

    def _least(self, role: Role, contexts: int, fill: float) -> Role | None:
        role, capacity = role.sized(gpus=1), self.capacities[str(role)]
        if role.kind == "learner":
            counts = worker_counts(role, self.hardware.gpus)
            # Between them, these have the least memory for each worker: the most shards, or the widest split.
            leanest = {counts[0]}
            for parts in (1, *SEQUENCE_PARALLEL):
                leanest.update(_last_multiple(counts, parts))
            if not any(self._can_fit(role.sized(workers=count), fill) for count in leanest):
                return None
            groups = (role.sized(workers=count) for count in counts)
            return next(group for group in groups if self._can_fit(group, fill))
        for width in widths(role, capacity, self.hardware):
            option = role.sized(tensor_parallel=width) if role.is_vllm else role
            if least_gb(option, capacity, contexts) <= budget_gb(option, capacity, fill):
                return option
        return None

    def _can_fit(self, learner: Role, fill: float) -> bool:
        return any(self._fits(option, fill) for option in learner_options(learner, only_lean=True))

    def _fits(self, learner: Role, fill: float) -> bool:
        capacity = self.capacities[str(learner)]
        return estimate_of(learner).gb <= capacity.room_gb(fill) and offloaded_gb(learner, capacity) <= capacity.host_gb

    def _learner(self, role: Role, fill: float) -> Role | None:
        """The fastest of its options that fit with the fewest savings. A tie goes to the lower ZeRO stage."""
        for options in learner_options_by_savings(role):
            fitting = [option for option in options if self._fits(option, fill)]
            if fitting:
                return _first_of_fastest(fitting, lambda option: self.timer.role_time(option).alone_s)
        return None

    def _sized(self, role: Role, count: int) -> Role:
        if role.kind == "learner":
            # More workers need not fit where fewer do: at stage 0, the second adds a buffer.
            choices = product(FILLS, range(count, role.processes - 1, -1))
            learners = (self._learner(role.sized(workers=workers), fill) for fill, workers in choices)
            return next(filter(None, learners))
        role, capacity = role.sized(replicas=count), self.capacities[str(role)]
        for contexts, fill in product((CACHED_CONTEXTS, 1), FILLS):  # A fuller GPU is better than a starved cache.
            if least_gb(role, capacity, contexts) <= budget_gb(role, capacity, fill):
                break
        return serving_within(role, capacity, budget_gb(role, capacity, fill), is_shared=False)

    def with_spare_gpus(self, alone: list[Role], sharing: list[Role], cards: int) -> list[Role]:
        """Nodes may not hold all that their GPUs add up to. Checking that at every step is slow, so it comes second."""
        gpus = self.hardware.gpus - cards
        counts = self._grown(alone, sharing, gpus, checks_nodes=False)
        if self._shortfall([*alone, *sharing], counts):
            counts = self._grown(alone, sharing, gpus, checks_nodes=True)
        return [self._sized(role, counts[str(role)]) for role in alone]

    def _grown(self, alone: list[Role], sharing: list[Role], gpus: int, *, checks_nodes: bool) -> Counts:
        """Gives out the spare GPUs a few at a time, to the role where each of them shortens a step most."""
        counts = {str(role): role.processes for role in alone}
        spare = gpus - claimed(alone)
        while True:
            offers = []
            for role in alone:
                for added in self._additions(role, counts[str(role)], spare, singly=checks_nodes):
                    more = counts | {str(role): counts[str(role)] + added}
                    if not (checks_nodes and self._shortfall([*alone, *sharing], more)):
                        offers.append((more, added * role.width))
            if not offers:
                return counts
            counts, taken = self._best_offer(alone, sharing, counts, offers)
            spare -= taken

    def _additions(self, role: Role, count: int, spare: int, *, singly: bool) -> list[int]:
        """The workers or replicas that it could gain next.

        One more may not help where many do, as when a learner first reaches a second node. So it may also double.
        """
        unit = role.model.learner.sequence_parallel if role.kind == "learner" else 1
        most = min(spare // role.width, self._most_processes(role) - count) // unit
        if most < 1:
            return []
        units = count // unit
        fewest = 1 if singly else max(units // GROWTH, 1)
        return [unit * added for added in sorted({min(fewest, most), min(units, most)})]

    def _best_offer(
        self, alone: list[Role], sharing: list[Role], counts: Counts, offers: list[tuple[Counts, int]]
    ) -> tuple[Counts, int]:
        """Each offer is new counts, with the GPUs that they add. Among equals, the roles' own times decide."""
        if len(alone) == 1:  # It gets them all in the end, so nothing needs to be timed.
            return offers[-1]
        step_s, roles_s = self._seconds(alone, sharing, counts)

        def gain_per_gpu(offer: tuple[Counts, int]) -> tuple[float, float]:
            more, gpus = offer
            new_step_s, new_roles_s = self._seconds(alone, sharing, more)
            return (step_s - new_step_s) / gpus, (roles_s - new_roles_s) / gpus

        best = max(offers, key=gain_per_gpu)
        if gain_per_gpu(best) > (0, 0):
            return best
        return min(offers, key=lambda offer: sum(count**2 for count in offer[0].values()))  # None helps: stay even.

    def _seconds(self, alone: list[Role], sharing: list[Role], counts: Counts) -> tuple[float, float]:
        """A step's, and the sum of the roles' own."""
        roles = list(sharing)
        times = {str(role): self.timer.role_time(role) for role in sharing}
        for role in alone:
            key = str(role), role.width, counts[str(role)]
            if key not in self._timed:
                sized = self._sized(role, counts[str(role)])
                self._timed[key] = sized, self.timer.role_time(sized, counts[str(role)])
            sized, times[str(role)] = self._timed[key]
            roles.append(sized)
        return self.timer.step_s(roles, times), sum(time.steady_s for time in times.values())

    def _most_processes(self, role: Role) -> int:
        """Any more would idle: a worker needs a reply to learn from, and a policy's group stays on one engine."""
        settings, batch = role.settings, role.settings.batch
        if role.kind == "learner":
            if "workers" in role.pinned or not role.is_policy:
                return role.processes
            return batch.prompts * self.work.group_learned(role).size // minibatches(settings)
        if role.kind == "scorer" or not self.work.groups_served(role):
            return role.processes
        if "replicas" in role.pinned:  # What an elastic pool is given stays free for it to grow into.
            return role.model.max_replicas
        episodes = settings.rollout.concurrency
        if any(other.is_policy for other in self.roles):
            episodes = min(episodes, batch.prompts * (settings.staleness + 1))
        return episodes * (1 if role.is_policy else batch.group_size)

    def _shortfall(self, roles: Sequence[Role], counts: Counts) -> str | None:
        at_once = {place_of(it): it for it in sorted(roles, key=lambda it: it.gpus * it.processes)}
        resources = [replace(it.resources, count=counts.get(str(it), it.processes)) for it in at_once.values()]
        return self.hardware.shortfall([*resources, *self.others])


def _first_of_fastest(options: Sequence[Option], seconds_of: Callable[[Option], float]) -> Option:
    """The first option that is as fast as any, as far as the estimate can tell."""
    seconds = [seconds_of(option) for option in options]
    tied_s = (1 + TIED_SHARE) * min(seconds) + TIED_S
    return next(option for option, own_s in zip(options, seconds, strict=True) if own_s <= tied_s)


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
    # A sync's buffers come and go while the engine stands still, so they may use the margin that `fill` leaves.
    sync_gb = estimate_of(role).parts.get("buffers", 0) if role.is_vllm else 0
    return min(capacity.room_gb(fill) + sync_gb, capacity.room_gb(FILLS[-1]))

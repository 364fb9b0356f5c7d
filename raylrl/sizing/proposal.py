"""Divides the GPUs among roles that run side by side, and picks the sizes under which each fits and a step is fastest.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its *sizes* are settings such as its number of workers, and roles that run *side by side* are all on their GPUs at once.
Each role first gets the fewest whole GPUs that it fits on. If there are too few GPUs for that, some roles *share* a
GPU, each with a fraction of it. Any spare GPUs are given out last. A *proposal* is a list of all the roles with their
sizes.

A *fill* is the largest share of a GPU's memory that the plan allows itself to use, such as 0.85. `FILLS` run from the
lowest to the highest. A *place* is the room that is reserved for a role. Roles that never run together, such as a
reward model's learner and the scorer that later serves it, use the same place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from raylrl.cluster.hardware import Hardware
from raylrl.cluster.resources import Resources
from raylrl.sizing.capacity import FILLS, HIGHEST_FILL, USUAL_FILL, Capacity, capacities_of
from raylrl.sizing.engine_options import AMPLE_CACHED_SEQUENCES
from raylrl.sizing.roles import SizedRole, place_of
from raylrl.sizing.sharing import SharedGpus, can_share_gpu, has_gpu_fraction, size_sharing_roles
from raylrl.sizing.spare_gpus import SpareGpuAllocator, describe_node_shortfall
from raylrl.sizing.step_time import StepTimer
from raylrl.sizing.whole_gpus import WholeGpuSizer, first_tied_for_fastest, whole_gpu_count
from raylrl.sizing.work import Workload


@dataclass(frozen=True)
class Tier:
    """How much room a role with whole GPUs is to have. A more ample tier may take more GPUs."""

    cached_sequences: int
    """The number of full-length sequences that an engine's KV cache must hold."""
    fill: float


TIERS = (  # From ample to tight.
    Tier(cached_sequences=AMPLE_CACHED_SEQUENCES, fill=USUAL_FILL),
    Tier(cached_sequences=1, fill=USUAL_FILL),
    Tier(cached_sequences=1, fill=HIGHEST_FILL),
)


@dataclass
class Planner:
    """Searches for the sizes of `roles` on one choice of hardware."""

    roles: list[SizedRole]
    """The roles that are on GPUs."""
    workload: Workload
    """The sequences and lengths that a step is assumed to have."""
    hardware: Hardware
    cpu_role_resources: Sequence[Resources] = ()
    """The needs of the roles without a GPU, which must find room on the same nodes."""
    capacities_override: Mapping[str, Capacity] | None = None
    """The roles' capacities, if they are less than the hardware's, as they are when roles use GPUs in turns."""
    first_placement_error: str | None = None
    """Why the first proposal for which there were enough GPUs found no room on the nodes. The search sets this."""

    @cached_property
    def capacities(self) -> Mapping[str, Capacity]:
        """The memory that each role can count on, by `str(role)`."""
        return self.capacities_override or capacities_of(self.roles, self.hardware)

    @cached_property
    def smallest_roles_by_tier(self) -> list[dict[str, SizedRole]]:
        """For each of `TIERS`, each role on the fewest whole GPUs that meet the tier, by `str(role)`.

        A role that cannot meet a tier is listed as it is in the next tighter tier. A role that cannot meet even the
        tightest tier is missing.
        """
        roles_by_tier: list[dict[str, SizedRole]] = []
        tighter_roles: dict[str, SizedRole] = {}
        for tier in reversed(TIERS):
            tier_roles = {}
            for role in self.roles:
                smallest_role = self._sizer.on_fewest_gpus(role, tier.cached_sequences, tier.fill)
                if smallest_role:
                    tier_roles[str(role)] = smallest_role
                elif str(role) in tighter_roles:
                    tier_roles[str(role)] = tighter_roles[str(role)]
            roles_by_tier.insert(0, tier_roles)
            tighter_roles = tier_roles
        return roles_by_tier

    def size_roles_side_by_side(self) -> list[SizedRole] | None:
        """Returns the roles with all their sizes, or None if they do not fit.

        Shared GPUs get the lowest fill that works, and at that fill, the fewest roles share a GPU. Roles with whole
        GPUs go by the fill of the most ample tier for which there is room.
        """
        for shared_gpu_fill in FILLS:
            for equally_large_choices in self._sharing_choices():
                proposals = []
                for sharing_roles in equally_large_choices:
                    proposal = self._proposal(sharing_roles, shared_gpu_fill)
                    if proposal:
                        proposals.append(proposal)
                if proposals:
                    # In a tie, the least busy roles are the ones to share.
                    proposals.sort(key=self._busy_seconds_of_sharing_roles)
                    return first_tied_for_fastest(proposals, self._timer.step_s)
        return None

    def only_role_on_fewest_gpus(self) -> SizedRole | None:
        """Returns the planner's only role on the fewest whole GPUs, or None if the hardware has no room for it."""
        (role,) = self.roles
        for tier_roles in self.smallest_roles_by_tier:
            smallest_role = tier_roles.get(str(role))
            if smallest_role and self._has_room([smallest_role], SharedGpus(roles=[], gpu_count=0)):
                return smallest_role
        return None

    def with_spare_gpus(self, smallest_role: SizedRole) -> SizedRole:
        """Returns a role from `only_role_on_fewest_gpus` with all the GPUs that it can use, and with all its sizes."""
        (grown_role,) = self._allocator.grow_roles([smallest_role], SharedGpus(roles=[], gpu_count=0))
        return grown_role

    @cached_property
    def _timer(self) -> StepTimer:
        return StepTimer(self.capacities, self.workload)

    @cached_property
    def _sizer(self) -> WholeGpuSizer:
        return WholeGpuSizer(self.hardware, self.capacities, self._timer)

    @cached_property
    def _allocator(self) -> SpareGpuAllocator:
        return SpareGpuAllocator(
            self.hardware,
            self.cpu_role_resources,
            self._sizer,
            self._timer,
            batch_limits_rows_at_once=any(role.is_policy for role in self.roles),
        )

    def _sharing_choices(self) -> Iterator[list[list[SizedRole]]]:
        """Yields the possible sets of roles that share GPUs, in lists of sets with equally many places.

        A role to which the user has given a fraction of a GPU is *forced* to share, and is in every set. Other roles
        that could share are *optional*. The list with no optional place comes first, then that with one, and so on.
        """
        forced_roles = [role for role in self.roles if has_gpu_fraction(role)]
        optional_roles = [role for role in self.roles if can_share_gpu(role) and not has_gpu_fraction(role)]
        optional_places = []
        for role in optional_roles:
            if place_of(role) not in optional_places:
                optional_places.append(place_of(role))

        if self.hardware.is_one_node:
            place_counts = list(range(len(optional_places) + 1))
        else:
            # On several nodes, Ray could put each fraction on a different GPU, and leave no whole GPU for the other
            # roles. So either no optional role shares, or all of them do.
            place_counts = sorted({0, len(optional_places)})

        for place_count in place_counts:
            choices = []
            for chosen_places in combinations(optional_places, place_count):
                chosen_roles = [role for role in optional_roles if place_of(role) in chosen_places]
                sharing_roles = forced_roles + chosen_roles
                if self._fewest_conceivable_gpus(sharing_roles) <= self.hardware.gpus:
                    choices.append(sharing_roles)
            yield choices

    def _fewest_conceivable_gpus(self, sharing_roles: list[SizedRole]) -> int:
        """Returns the GPUs needed if memory were no limit: one for all `sharing_roles`, and one per other place."""
        all_places = {place_of(role) for role in self.roles}
        sharing_places = {place_of(role) for role in sharing_roles}
        shared_gpus = 1 if sharing_roles else 0
        return len(all_places - sharing_places) + shared_gpus

    def _proposal(self, sharing_roles: list[SizedRole], shared_gpu_fill: float) -> list[SizedRole] | None:
        """Returns all roles with their sizes, such that only `sharing_roles` share GPUs, or None if they do not fit."""
        shared = size_sharing_roles(sharing_roles, self.capacities, shared_gpu_fill)
        if not shared:
            return None
        sharing_names = {str(role) for role in sharing_roles}
        whole_names = [str(role) for role in self.roles if str(role) not in sharing_names]
        for tier_roles in self.smallest_roles_by_tier:
            if not all(name in tier_roles for name in whole_names):
                continue
            whole_roles = [tier_roles[name] for name in whole_names]
            if self._has_room(whole_roles, shared):
                grown_roles = self._allocator.grow_roles(whole_roles, shared)
                sized_by_name = {str(role): role for role in [*grown_roles, *shared.roles]}
                return [sized_by_name[str(role)] for role in self.roles]
        return None

    def _has_room(self, whole_roles: list[SizedRole], shared: SharedGpus) -> bool:
        """Returns whether there are enough GPUs, on nodes that suit the roles. This may set `first_placement_error`."""
        if whole_gpu_count(whole_roles) + shared.gpu_count > self.hardware.gpus:
            return False
        shortfall = describe_node_shortfall(self.hardware, [*whole_roles, *shared.roles], self.cpu_role_resources)
        if shortfall and not self.first_placement_error:
            self.first_placement_error = shortfall
        return not shortfall

    def _busy_seconds_of_sharing_roles(self, roles: list[SizedRole]) -> float:
        """Returns how long those of `roles` that share a GPU work on a step, in sum."""
        return sum(self._timer.role_time(role).latency_s for role in roles if has_gpu_fraction(role))

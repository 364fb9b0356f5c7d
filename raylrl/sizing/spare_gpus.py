"""Gives out the GPUs that are left once every role fits, to the roles where they shorten a step most.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its processes are a learner's workers, or the replicas of a model's engine, or those of its *scorer*, which runs an
encoder or a reward model. Only the *whole roles*, whose processes have whole GPUs, can grow. The *sharing roles* have
fractions of a GPU, and their sizes are settled already. A setting is *pinned* if the user or the task gave it.
`role.tensor_parallel` is the number of GPUs in one process, which is 1 for a learner.

A *row* is one example of the dataset. A step trains on `batch.prompts` rows, and a row's *group* is the sequences that
a role gets for it. The setting `staleness` says how many steps the sampling may run ahead of the learner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raylrl.cluster.hardware import Hardware
from raylrl.cluster.resources import Resources
from raylrl.sizing.roles import SizedRole, largest_in_each_place
from raylrl.sizing.sharing import SharedGpus
from raylrl.sizing.step_time import RoleTime, StepTimer
from raylrl.sizing.whole_gpus import WholeGpuSizer, whole_gpu_count
from raylrl.sizing.work import updates_per_pass

GROWTH_DIVISOR = 8  # A large role grows by an eighth at a time, which keeps the plan for a large cluster quick.

Counts = dict[str, int]
"""The number of workers or replicas of each role, by `str(role)`."""


@dataclass(frozen=True)
class Offer:
    """One way to give out some more GPUs, all to the same role."""

    counts: Counts
    """The counts of all whole roles, if the offer is taken."""
    added_gpus: int


@dataclass
class SpareGpuAllocator:
    """Grows roles greedily, a few GPUs at a time."""

    hardware: Hardware
    cpu_role_resources: Sequence[Resources]
    """The needs of the roles without a GPU, which must find room on the same nodes."""
    sizer: WholeGpuSizer
    timer: StepTimer
    batch_limits_rows_at_once: bool
    """Whether a step's batch limits the rows in flight, as it does if a policy is among the planned roles."""
    _timed_roles: dict[tuple[str, int, int], tuple[SizedRole, RoleTime]] = field(default_factory=dict, init=False)
    """A cache of sized and timed roles. Its keys are a role's name, its tensor parallelism, and its process count."""

    def grow_roles(self, whole_roles: list[SizedRole], shared: SharedGpus) -> list[SizedRole]:
        """Returns `whole_roles` after the spare GPUs are given out. Each role is passed in at its fewest GPUs.

        A role's other sizes, such as its batch and cache, are then chosen for its final number of processes.
        """
        counts = self._grown_counts(whole_roles, shared, checks_nodes=False)
        # Enough GPUs in total do not guarantee that every process finds a suitable node. Checking the nodes for every
        # offer is slow, so it is done only if the quick result does not fit.
        if not self._fits_on_nodes([*whole_roles, *shared.roles], counts):
            counts = self._grown_counts(whole_roles, shared, checks_nodes=True)
        return [self.sizer.with_workers_or_replicas(role, counts[str(role)]) for role in whole_roles]

    def _fits_on_nodes(self, roles: list[SizedRole], counts: Counts) -> bool:
        return not describe_node_shortfall(self.hardware, roles, self.cpu_role_resources, counts)

    def _grown_counts(self, whole_roles: list[SizedRole], shared: SharedGpus, *, checks_nodes: bool) -> Counts:
        """Returns the roles' counts after taking the best offer again and again, until no role can grow."""
        all_roles = [*whole_roles, *shared.roles]
        counts = {str(role): role.workers_or_replicas for role in whole_roles}
        spare_gpus = self.hardware.gpus - shared.gpu_count - whole_gpu_count(whole_roles)
        while True:
            offers = []
            for role in whole_roles:
                count = counts[str(role)]
                for added_processes in self._additions(role, count, spare_gpus, in_smallest_steps=checks_nodes):
                    new_counts = counts | {str(role): count + added_processes}
                    if checks_nodes and not self._fits_on_nodes(all_roles, new_counts):
                        continue
                    offers.append(Offer(new_counts, added_gpus=added_processes * role.tensor_parallel))
            if not offers:
                return counts
            best_offer = self._best_offer(offers, whole_roles, shared.roles, counts)
            counts = best_offer.counts
            spare_gpus -= best_offer.added_gpus

    def _additions(self, role: SizedRole, count: int, spare_gpus: int, *, in_smallest_steps: bool) -> list[int]:
        """Returns the numbers of processes that a role with `count` of them could gain next, fewest first.

        Beside a small step, the role may double. Adding one process may not help where adding many does, as when a
        learner first reaches a second node.
        """
        # A role grows in units: a replica, or a whole sequence-parallel group of workers.
        processes_per_unit = role.model_settings.learner.sequence_parallel if role.kind == "learner" else 1
        most_added_processes = min(spare_gpus // role.tensor_parallel, self._most_useful_processes(role) - count)
        most_added_units = most_added_processes // processes_per_unit
        if most_added_units < 1:
            return []
        present_units = count // processes_per_unit
        small_step_units = 1 if in_smallest_steps else max(present_units // GROWTH_DIVISOR, 1)
        added_units = {min(small_step_units, most_added_units), min(present_units, most_added_units)}
        return [processes_per_unit * units for units in sorted(added_units)]

    def _most_useful_processes(self, role: SizedRole) -> int:
        """Returns the most workers or replicas that the role may have, and that a step can keep busy."""
        settings = role.job_settings
        workload = self.timer.workload
        if role.kind == "learner":
            if "workers" in role.pinned_settings or not role.is_policy:  # A reward model's learner does not grow.
                return role.workers_or_replicas
            replies_per_step = settings.batch.prompts * workload.group_learned_per_row(role).size
            return replies_per_step // updates_per_pass(role)  # Each worker needs a reply to learn from in each update.
        # A scorer does not grow, and neither do engines that a step asks nothing of.
        if role.kind == "scorer" or not workload.groups_served_per_row(role):
            return role.workers_or_replicas
        # If the user gave a range of replicas, the role starts with the fewest, and its further GPUs stay free for it.
        if "replicas" in role.pinned_settings:
            return role.model_settings.max_replicas

        rows_at_once = settings.rollout.concurrency
        if self.batch_limits_rows_at_once:
            steps_at_once = settings.staleness + 1
            rows_at_once = min(rows_at_once, settings.batch.prompts * steps_at_once)
        if role.is_policy:  # All of a policy's replies to one row come from one engine.
            return rows_at_once
        return rows_at_once * settings.batch.group_size

    def _best_offer(
        self, offers: list[Offer], whole_roles: list[SizedRole], sharing_roles: list[SizedRole], counts: Counts
    ) -> Offer:
        """Returns the offer that shortens a step most for each GPU that it adds.

        In a tie, the offer that most shortens the sum of the roles' own times wins. If no offer gains anything, the
        offer that leaves the roles' counts most alike wins.
        """
        if len(whole_roles) == 1:  # That role gets all the GPUs in the end, so nothing needs to be timed.
            return offers[-1]  # This is the largest offer.
        step_s, all_roles_s = self._times_s(whole_roles, sharing_roles, counts)

        def gain_per_gpu(offer: Offer) -> tuple[float, float]:
            new_step_s, new_all_roles_s = self._times_s(whole_roles, sharing_roles, offer.counts)
            step_gain_s = (step_s - new_step_s) / offer.added_gpus
            all_roles_gain_s = (all_roles_s - new_all_roles_s) / offer.added_gpus
            return step_gain_s, all_roles_gain_s

        best_offer = max(offers, key=gain_per_gpu)
        no_gain = (0, 0)
        if gain_per_gpu(best_offer) > no_gain:
            return best_offer
        return min(offers, key=_unevenness)

    def _times_s(
        self, whole_roles: list[SizedRole], sharing_roles: list[SizedRole], counts: Counts
    ) -> tuple[float, float]:
        """Returns the time of a step at `counts`, and the sum of the times for which the roles work on a step."""
        sized_roles = list(sharing_roles)
        role_times = {str(role): self.timer.role_time(role) for role in sharing_roles}
        for role in whole_roles:
            sized_role, role_time = self._sized_and_timed(role, counts[str(role)])
            sized_roles.append(sized_role)
            role_times[str(role)] = role_time
        # `pipelined_s` is a role's time for each step, when its work on one step may overlap that on the next.
        all_roles_s = sum(time.pipelined_s for time in role_times.values())
        return self.timer.step_s(sized_roles, role_times), all_roles_s

    def _sized_and_timed(self, role: SizedRole, count: int) -> tuple[SizedRole, RoleTime]:
        key = (str(role), role.tensor_parallel, count)
        if key not in self._timed_roles:
            sized_role = self.sizer.with_workers_or_replicas(role, count)
            self._timed_roles[key] = (sized_role, self.timer.role_time(sized_role, replicas=count))
        return self._timed_roles[key]


def describe_node_shortfall(
    hardware: Hardware,
    roles: Sequence[SizedRole],
    cpu_role_resources: Sequence[Resources],
    counts: Counts | None = None,
) -> str | None:
    """Returns a sentence on the first role that finds no room on the nodes, or None if all find room.

    A role in `counts` is tried with that many processes. Roles that never run together, such as a reward model's
    learner and its scorer, have the same *place*, and only the larger of them is tried.
    """
    counts = counts or {}
    largest_by_place = largest_in_each_place(roles, lambda role: role.gpus_per_rank * role.workers_or_replicas)
    gpu_resources = []
    for role in largest_by_place.values():
        gpu_resources.append(replace(role.ray_resources, process_count=counts.get(str(role), role.workers_or_replicas)))
    return hardware.describe_shortfall([*gpu_resources, *cpu_role_resources])


def _unevenness(offer: Offer) -> int:
    """Returns a number that is smallest for the offer that leaves the roles' counts most alike."""
    return sum(count**2 for count in offer.counts.values())

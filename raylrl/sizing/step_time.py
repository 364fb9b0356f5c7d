"""How long a step takes under a plan: each role's time, how those overlap, the weight syncs, and the changes of turn.

A *role* is a group of processes that do the same work, such as the policy's learner or the judge's engines. Roles
either run *side by side*, each on GPUs or fractions of its own, or *take turns* on the same GPUs and sleep in host
memory in between. The setting `staleness` says how many steps the sampling may run ahead of the learner. A *sync* sends
a policy's new weights from its learner to its engines. A *row* is one example of the dataset.

docs/memory.md lists the terms, and compares the result with published steps. No step has been timed on a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.capacity import Capacity, cache_gb, taken_gb
from raylrl.sizing.engine_time import ReplicaTimer
from raylrl.sizing.learner_time import learning_s
from raylrl.sizing.memory import sleeping_bytes
from raylrl.sizing.precision import bytes_per_element
from raylrl.sizing.roles import SizedRole, total_role_gpus
from raylrl.sizing.sharing import RolesOnGpu, assign_to_gpus, must_share
from raylrl.sizing.speeds import FAST, SLOW, USUAL, Pace, Speeds
from raylrl.sizing.work import Work
from raylrl.sync.routes import choose_transport

TURN_OVERHEAD_S = 1  # For a role to go to sleep and to wake, apart from moving its tensors.
SYNC_OVERHEAD_S = 0.3  # For a sync's calls and its verification, apart from moving the weights.
# The speed at which an engine copies received weights into its model. If the learner is on the same GPU, and shares the
# weights by CUDA IPC, this copy is all that a sync moves.
LOADED_BYTES_PER_S = 20e9


@dataclass(frozen=True)
class RoleTime:
    """How long one role works on a step."""

    alone_s: float
    """The time from the first of a step's rows to the last, if the role has no other rows to work on."""
    steady_s: float
    """The time for each step, if the role may also work on the rows of the later steps that `staleness` lets start."""


@dataclass(frozen=True)
class StepTime:
    """The estimated time of a whole step."""

    seconds: float
    """The most likely time."""
    least_s: float
    """The time if the hardware is used very well."""
    most_s: float
    """The time if the hardware is used badly."""
    longest_replies_s: float
    """The most likely time if every reply ran to its limit."""
    parts: Mapping[str, float]
    """The seconds of each role, of the syncs and of the changes of turn. Roles that run side by side may overlap."""


def rounded(estimate: float) -> str:
    """Returns `estimate` with two significant digits, as no estimate is good for more. 1234.5 gives "1,200"."""
    two_digits = float(f"{estimate:.2g}")
    return f"{two_digits:,.10g}"


def step_time(
    roles: Sequence[SizedRole], capacities: Mapping[str, Capacity], work: Work, *, in_turns: bool
) -> StepTime:
    """Returns the time of a step. Evaluations, checkpoints and roles without a GPU are not counted."""
    timer = StepTimer(capacities, work, in_turns)
    longest_lengths = replace(work.lengths, reply_share=1)  # Every reply runs to `max_tokens`.
    work_with_longest_replies = replace(work, lengths=longest_lengths)
    return StepTime(
        seconds=timer.step_s(roles),
        least_s=replace(timer, pace=FAST).step_s(roles),
        most_s=replace(timer, pace=SLOW).step_s(roles),
        longest_replies_s=replace(timer, work=work_with_longest_replies).step_s(roles),
        parts=timer.parts(roles),
    )


@dataclass(frozen=True)
class StepTimer:
    """Times roles whose sizes have all been chosen."""

    capacities: Mapping[str, Capacity]
    """The hardware of each role, by `str(role)`."""
    work: Work
    in_turns: bool = False
    pace: Pace = USUAL

    def step_s(self, roles: Sequence[SizedRole], role_times: Mapping[str, RoleTime] | None = None) -> float:
        """Returns the time of a step. A caller that has each role's `role_time` already may pass `role_times`."""
        if self.in_turns:
            return sum(self.parts(roles).values())
        if not role_times:
            role_times = {str(role): self.role_time(role) for role in roles}

        # A row passes through the roles one after the other, and only so many steps' rows are under way at once.
        steps_at_once = self.work.settings.staleness + 1
        latency_bound_s = sum(time.alone_s for time in role_times.values()) / steps_at_once
        # A step also takes no less than its busiest role does, or than all the roles on one shared GPU do together.
        lower_bounds_s = [latency_bound_s]
        for time in role_times.values():
            lower_bounds_s.append(time.steady_s)
        for gpu_roles in self._shared_gpus(roles):
            lower_bounds_s.append(sum(role_times[str(role)].steady_s for role in gpu_roles))
        return max(lower_bounds_s) + self._syncs_s(roles)

    def parts(self, roles: Sequence[SizedRole]) -> dict[str, float]:
        """Returns the seconds of each part of a step, by the part's name. Parts that take no time are left out."""
        seconds_by_part = {}
        for role in roles:
            time = self.role_time(role)
            # A policy's replies may go on over several turns. Any other role must finish the oldest step's rows within
            # a single turn.
            seconds_by_part[str(role)] = time.steady_s if self.in_turns and role.is_policy else time.alone_s
        seconds_by_part["syncs"] = self._syncs_s(roles)
        if self.in_turns:
            working_roles = [role for role in roles if seconds_by_part[str(role)]]
            seconds_by_part["changing turns"] = sum(self._turn_change_s(role) for role in working_roles)
        return {part: seconds for part, seconds in seconds_by_part.items() if seconds}

    def role_time(self, role: SizedRole, replicas: int | None = None) -> RoleTime:
        """Returns how long `role` works on a step. `replicas` defaults to the fewest that the role may have."""
        if role.kind != "learner":
            return self._replicas_time(role, replicas or role.processes)
        if not role.is_policy:  # A reward model's learner has ended before the first step.
            return RoleTime(alone_s=0, steady_s=0)
        seconds = learning_s(role, self.work, self._speeds(role))
        return RoleTime(alone_s=seconds, steady_s=seconds)

    def _replicas_time(self, role: SizedRole, replicas: int) -> RoleTime:
        """Returns the time of engines or a scorer, whose `replicas` divide a step's rows evenly."""
        settings = role.settings
        cache_bytes = cache_gb(role, self.capacities[str(role)]) * GB if role.is_vllm else 0
        replica = ReplicaTimer(role, self._speeds(role), cache_bytes)

        steps_at_once = settings.staleness + 1
        rows_per_step = settings.batch.prompts / replicas
        most_rows_at_once = settings.rollout.concurrency / replicas
        rows_at_once_alone = min(rows_per_step, most_rows_at_once)
        rows_at_once_steady = min(steps_at_once * rows_per_step, most_rows_at_once)

        alone_s = 0.0
        busy_s = 0.0  # This leaves out the wait for the longest reply, as the rows of later steps keep the batch full.
        for group in self.work.groups_served(role):
            alone_s += replica.busy_s(group, rows_per_step, rows_at_once_alone) + replica.tail_s(group)
            busy_s += replica.busy_s(group, rows_per_step, rows_at_once_steady)
        return RoleTime(alone_s=alone_s, steady_s=max(busy_s, alone_s / steps_at_once))

    def _speeds(self, role: SizedRole) -> Speeds:
        capacity = self.capacities[str(role)]
        return Speeds(capacity.kind, capacity.gpus_per_node, self.pace)

    def _shared_gpus(self, roles: Sequence[SizedRole]) -> list[RolesOnGpu]:
        """Returns the roles on each GPU that is divided into fractions."""
        sharing_roles = [role for role in roles if must_share(role)]
        gb_by_role = {str(role): taken_gb(role, self.capacities[str(role)]) for role in sharing_roles}
        return assign_to_gpus(sharing_roles, gb_by_role)

    def _turn_change_s(self, role: SizedRole) -> float:
        """Returns the time for `role` to move its tensors to the host after its turn, and back before the next."""
        speeds = self._speeds(role)
        return speeds.delay_s(TURN_OVERHEAD_S) + speeds.host_link_s(2 * sleeping_bytes(role))

    def _syncs_s(self, roles: Sequence[SizedRole]) -> float:
        """Returns a step's share of all policies' syncs. A learner and its engines both stand still during a sync."""
        learners_by_policy = {role.name: role for role in roles if role.is_policy and role.kind == "learner"}
        seconds = 0.0
        for role in roles:
            if role.kind == "engines" and role.name in learners_by_policy:
                seconds += self._sync_s(learners_by_policy[role.name], role, roles)
        return seconds / self.work.settings.sync.every

    def _sync_s(self, learner: SizedRole, engines: SizedRole, all_roles: Sequence[SizedRole]) -> float:
        """Returns the time of one sync from `learner` to `engines`."""
        speeds = self._speeds(learner)
        weight_bytes = bytes_per_element(learner) * learner.shape.trained
        loading_s = speeds.delay_s(SYNC_OVERHEAD_S + weight_bytes / LOADED_BYTES_PER_S)
        gathering_s = 0.0
        if learner.model.learner.zero == 3:  # Each worker has only a shard of the weights that are to be sent.
            gathering_s = speeds.ring_s(weight_bytes, gpus=learner.processes)

        # The transport, such as NCCL or CUDA IPC, depends on the sizes of both roles, so their settings are combined.
        model = engines.model.model_copy(update={"learner": learner.model.learner})
        is_on_learner_gpu = self._are_on_learner_gpus(engines, learner, all_roles)
        transport = choose_transport(model, is_on_learner_gpu=is_on_learner_gpu)
        leaves_node = total_role_gpus(all_roles) > speeds.gpus_per_node
        return loading_s + gathering_s + transport.transfer_s(weight_bytes, speeds, leaves_node=leaves_node)

    def _are_on_learner_gpus(self, engines: SizedRole, learner: SizedRole, all_roles: Sequence[SizedRole]) -> bool:
        """Returns whether every replica of `engines` is on a GPU that `learner` is on too."""
        if self.in_turns:
            return engines.processes * engines.width <= learner.processes
        if not must_share(engines):
            return False
        for gpu_roles in self._shared_gpus(all_roles):
            names_on_gpu = {str(role) for role in gpu_roles}
            if str(engines) in names_on_gpu and str(learner) not in names_on_gpu:
                return False
        return True

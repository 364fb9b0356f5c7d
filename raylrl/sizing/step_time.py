"""How long a step takes under a plan: each role's time, how those overlap, the weight syncs, and the changes of turn.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. Roles either run *side by side*, each on GPUs or fractions of its own, or
*take turns* on the same GPUs and sleep in host memory in between.

The setting `staleness` says how many steps the sampling may run ahead of the learner. A *sync* sends a policy's new
weights from its learner to its engines. A *row* is one example of the dataset. A row's *group* is the sequences that a
role gets for it, and the `Workload` says how many and how long those are assumed to be. A `Pace` says what share of the
hardware's peak speeds is reached, and `speeds.delay_s` scales a fixed time by the pace.

docs/memory.md lists the terms, and compares the result with published steps. No step has been timed on a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.capacity import Capacity, allocated_gb_per_rank, kv_cache_gb
from raylrl.sizing.engine_time import ReplicaTimer
from raylrl.sizing.learner_time import learner_step_s
from raylrl.sizing.memory import bytes_moved_on_sleep
from raylrl.sizing.precision import bytes_per_element
from raylrl.sizing.roles import SizedRole, total_gpus_side_by_side
from raylrl.sizing.sharing import RolesOnGpu, has_gpu_fraction, pack_onto_shared_gpus
from raylrl.sizing.speeds import FAST_PACE, SLOW_PACE, USUAL_PACE, Pace, Speeds
from raylrl.sizing.work import Workload
from raylrl.sync.routes import choose_transport

TURN_OVERHEAD_S = 1  # For a role to go to sleep and to wake, apart from moving its tensors.
SYNC_OVERHEAD_S = 0.3  # For a sync's calls and its verification, apart from moving the weights.
# The speed at which an engine copies received weights into its model. If the learner is on the same GPU, and shares the
# weights by CUDA IPC, this copy is all that a sync moves.
LOADED_BYTES_PER_S = 20e9


@dataclass(frozen=True)
class RoleTime:
    """How long one role works on a step."""

    latency_s: float
    """The time from the first of a step's rows to the last, if the role has no other rows to work on."""
    pipelined_s: float
    """The time for each step, if the role may also work on the rows of the later steps that `staleness` lets start."""


@dataclass(frozen=True)
class StepTime:
    """The estimated time of a whole step."""

    likely_s: float
    """The most likely time."""
    least_s: float
    """The time if the hardware is used very well."""
    most_s: float
    """The time if the hardware is used badly."""
    with_longest_replies_s: float
    """The most likely time if every reply ran to its limit."""
    seconds_by_part: Mapping[str, float]
    """The seconds of each role, of the syncs and of the changes of turn. Roles that run side by side may overlap."""


def format_two_digits(estimate: float) -> str:
    """Returns `estimate` with two significant digits, as no estimate is good for more. 1234.5 gives "1,200"."""
    two_digits = float(f"{estimate:.2g}")
    return f"{two_digits:,.10g}"


def estimate_step_time(
    roles: Sequence[SizedRole], capacities: Mapping[str, Capacity], workload: Workload, *, in_turns: bool
) -> StepTime:
    """Returns the time of a step. Evaluations, checkpoints and roles without a GPU are not counted."""
    timer = StepTimer(capacities, workload, in_turns)
    longest_lengths = replace(workload.lengths, mean_reply_share=1)  # Every reply runs to `max_tokens`.
    workload_with_longest_replies = replace(workload, lengths=longest_lengths)
    return StepTime(
        likely_s=timer.step_s(roles),
        least_s=replace(timer, pace=FAST_PACE).step_s(roles),
        most_s=replace(timer, pace=SLOW_PACE).step_s(roles),
        with_longest_replies_s=replace(timer, workload=workload_with_longest_replies).step_s(roles),
        seconds_by_part=timer.seconds_by_part(roles),
    )


@dataclass(frozen=True)
class StepTimer:
    """Times roles whose sizes have all been chosen."""

    capacities: Mapping[str, Capacity]
    """The hardware of each role, by `str(role)`."""
    workload: Workload
    in_turns: bool = False
    pace: Pace = USUAL_PACE

    def step_s(self, roles: Sequence[SizedRole], role_times: Mapping[str, RoleTime] | None = None) -> float:
        """Returns the time of a step. A caller that has each role's `role_time` already may pass `role_times`."""
        if self.in_turns:
            return sum(self.seconds_by_part(roles).values())
        if not role_times:
            role_times = {str(role): self.role_time(role) for role in roles}

        # A row passes through the roles one after the other, and only so many steps' rows are under way at once.
        steps_at_once = self.workload.settings.staleness + 1
        latency_bound_s = sum(time.latency_s for time in role_times.values()) / steps_at_once
        # A step also takes no less than its busiest role does, or than all the roles on one shared GPU do together.
        lower_bounds_s = [latency_bound_s]
        for time in role_times.values():
            lower_bounds_s.append(time.pipelined_s)
        for gpu_roles in self._shared_gpus(roles):
            lower_bounds_s.append(sum(role_times[str(role)].pipelined_s for role in gpu_roles))
        return max(lower_bounds_s) + self._syncs_s(roles)

    def seconds_by_part(self, roles: Sequence[SizedRole]) -> dict[str, float]:
        """Returns the seconds of each part of a step, by the part's name. Parts that take no time are left out."""
        seconds_by_part = {}
        for role in roles:
            time = self.role_time(role)
            # A policy's engines may carry unfinished replies over to their next turn on the GPUs. Any other role must
            # finish the oldest step's rows within a single turn.
            seconds_by_part[str(role)] = time.pipelined_s if self.in_turns and role.is_policy else time.latency_s
        seconds_by_part["syncs"] = self._syncs_s(roles)
        if self.in_turns:
            working_roles = [role for role in roles if seconds_by_part[str(role)]]
            seconds_by_part["changing turns"] = sum(self._turn_change_s(role) for role in working_roles)
        return {part: seconds for part, seconds in seconds_by_part.items() if seconds}

    def role_time(self, role: SizedRole, replicas: int | None = None) -> RoleTime:
        """Returns how long `role` works on a step. `replicas` defaults to the fewest that the role may have."""
        if role.kind != "learner":
            return self._replicas_time(role, replicas or role.workers_or_replicas)
        if not role.is_policy:  # A reward model's learner has ended before the first step.
            return RoleTime(latency_s=0, pipelined_s=0)
        seconds = learner_step_s(role, self.workload, self._speeds(role))
        return RoleTime(latency_s=seconds, pipelined_s=seconds)

    def _replicas_time(self, role: SizedRole, replicas: int) -> RoleTime:
        """Returns the time of engines or a scorer, whose `replicas` divide a step's rows evenly."""
        settings = role.job_settings
        cache_bytes = kv_cache_gb(role, self.capacities[str(role)]) * GB if role.is_vllm else 0
        replica = ReplicaTimer(role, self._speeds(role), cache_bytes)

        steps_at_once = settings.staleness + 1
        rows_per_step = settings.batch.prompts / replicas
        most_rows_at_once = settings.rollout.concurrency / replicas
        # A replica can batch the rows of one step, or when pipelined, those of all the steps that are under way.
        rows_of_one_step = min(rows_per_step, most_rows_at_once)
        rows_of_all_steps = min(steps_at_once * rows_per_step, most_rows_at_once)

        latency_s = 0.0
        busy_s = 0.0  # This leaves out the wait for the longest reply, as the rows of later steps keep the batch full.
        for group in self.workload.groups_served_per_row(role):
            batch_s = replica.prefill_and_decode_s(group, rows_per_step, rows_of_one_step)
            latency_s += batch_s + replica.longest_reply_tail_s(group)
            busy_s += replica.prefill_and_decode_s(group, rows_per_step, rows_of_all_steps)
        return RoleTime(latency_s=latency_s, pipelined_s=max(busy_s, latency_s / steps_at_once))

    def _speeds(self, role: SizedRole) -> Speeds:
        capacity = self.capacities[str(role)]
        return Speeds(capacity.gpu_kind, capacity.gpus_per_node, self.pace)

    def _shared_gpus(self, roles: Sequence[SizedRole]) -> list[RolesOnGpu]:
        """Returns the roles on each GPU that is divided into fractions."""
        sharing_roles = [role for role in roles if has_gpu_fraction(role)]
        gb_by_role = {str(role): allocated_gb_per_rank(role, self.capacities[str(role)]) for role in sharing_roles}
        return pack_onto_shared_gpus(sharing_roles, gb_by_role)

    def _turn_change_s(self, role: SizedRole) -> float:
        """Returns the time for `role` to move its tensors to the host after its turn, and back before the next."""
        speeds = self._speeds(role)
        return speeds.delay_s(TURN_OVERHEAD_S) + speeds.host_copy_s(2 * bytes_moved_on_sleep(role))

    def _syncs_s(self, roles: Sequence[SizedRole]) -> float:
        """Returns a step's share of all policies' syncs, which come once in `sync.every` steps.

        A learner and its engines both stand still during a sync.
        """
        learners_by_policy = {role.model_name: role for role in roles if role.is_policy and role.kind == "learner"}
        seconds = 0.0
        for role in roles:
            if role.kind == "engines" and role.model_name in learners_by_policy:
                seconds += self._sync_s(learners_by_policy[role.model_name], role, roles)
        return seconds / self.workload.settings.sync.every

    def _sync_s(self, learner: SizedRole, engines: SizedRole, all_roles: Sequence[SizedRole]) -> float:
        """Returns the time of one sync from `learner` to `engines`."""
        speeds = self._speeds(learner)
        weight_bytes = bytes_per_element(learner) * learner.shape.trained_parameters
        loading_s = speeds.delay_s(SYNC_OVERHEAD_S + weight_bytes / LOADED_BYTES_PER_S)
        gathering_s = 0.0
        if learner.model_settings.learner.zero == 3:  # Each worker has only a shard of the weights that are to be sent.
            # An all-gather passes the weights once around the ring of GPUs.
            gathering_s = speeds.ring_pass_s(weight_bytes, gpus=learner.workers_or_replicas)

        # The transport, such as NCCL or CUDA IPC, depends on the sizes of both roles, so their settings are combined.
        model = engines.model_settings.model_copy(update={"learner": learner.model_settings.learner})
        is_on_learner_gpu = self._are_on_learner_gpus(engines, learner, all_roles)
        transport = choose_transport(model, is_on_learner_gpu=is_on_learner_gpu)
        crosses_nodes = total_gpus_side_by_side(all_roles) > speeds.gpus_per_node
        return (
            loading_s + gathering_s + transport.estimate_transfer_s(weight_bytes, speeds, crosses_nodes=crosses_nodes)
        )

    def _are_on_learner_gpus(self, engines: SizedRole, learner: SizedRole, all_roles: Sequence[SizedRole]) -> bool:
        """Returns whether every replica of `engines` is on a GPU that `learner` is on too."""
        if self.in_turns:
            return engines.total_gpus <= learner.total_gpus
        if not has_gpu_fraction(engines):
            return False
        for gpu_roles in self._shared_gpus(all_roles):
            names_on_gpu = {str(role) for role in gpu_roles}
            if str(engines) in names_on_gpu and str(learner) not in names_on_gpu:
                return False
        return True

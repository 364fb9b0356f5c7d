"""How long a step takes under a plan: each role's time, how those overlap, the weight sync, and the changes of turn.

docs/memory.md lists the terms, and compares the result with published steps. No step has been timed on a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.engine_time import Engine
from raylrl.sizing.learner_time import learning_s
from raylrl.sizing.memory import element_bytes, sleeping_bytes
from raylrl.sizing.options import Capacity, cache_gb, taken_gb
from raylrl.sizing.roles import Role, place_of
from raylrl.sizing.sharing import RolesOnGpu, must_share, packed
from raylrl.sizing.speeds import FAST, SLOW, USUAL, Pace, Speeds
from raylrl.sizing.work import Work
from raylrl.sync.routes import choose_transport

SWITCH_S = 1  # For a role to sleep and to wake, apart from moving its tensors.
SYNC_S = 0.3  # For a sync's calls and its verification, apart from moving the weights.
LOADED_BYTES_PER_S = 20e9  # Through a sync's buckets into an engine's weights. By IPC, that is all there is to do.


@dataclass(frozen=True)
class RoleTime:
    alone_s: float
    """For one step's rows and no others, from the first to the last."""
    steady_s: float
    """For each step, if it may also work on the rows of the steps that `staleness` lets start."""


@dataclass(frozen=True)
class StepTime:
    seconds: float
    least_s: float
    """At the fast pace."""
    most_s: float
    """At the slow pace."""
    longest_replies_s: float
    """At the usual pace, if every reply ran to its limit."""
    parts: Mapping[str, float]
    """The seconds of each role, of the syncs and of the changes of turn. Side by side, the roles' may overlap."""


def rounded(estimate: float) -> str:
    """To two digits, as no estimate is good for more."""
    return f"{float(f'{estimate:.2g}'):,.10g}"


def step_time(roles: Sequence[Role], capacities: Mapping[str, Capacity], work: Work, *, in_turns: bool) -> StepTime:
    """Evaluations, checkpoints and roles without a GPU are not counted."""
    timer = StepTimer(capacities, work, in_turns)
    longest_replies = replace(work, lengths=replace(work.lengths, reply_share=1))
    return StepTime(
        seconds=timer.step_s(roles),
        least_s=replace(timer, pace=FAST).step_s(roles),
        most_s=replace(timer, pace=SLOW).step_s(roles),
        longest_replies_s=replace(timer, work=longest_replies).step_s(roles),
        parts=timer.parts(roles),
    )


@dataclass(frozen=True)
class StepTimer:
    """Times roles that have all their sizes."""

    capacities: Mapping[str, Capacity]
    work: Work
    in_turns: bool = False
    pace: Pace = USUAL

    def step_s(self, roles: Sequence[Role], times: Mapping[str, RoleTime] | None = None) -> float:
        """`times` saves working out each role's `role_time` again."""
        if self.in_turns:
            return sum(self.parts(roles).values())
        times = times or {str(role): self.role_time(role) for role in roles}
        # A row passes through the roles one after the other, and only so many steps' rows are under way at once.
        bounds = [sum(time.alone_s for time in times.values()) / (self.work.settings.staleness + 1)]
        bounds += [time.steady_s for time in times.values()]
        for card in self._shared_cards(roles):
            bounds.append(sum(times[str(role)].steady_s for role in card))
        return max(bounds) + self._syncs_s(roles)

    def parts(self, roles: Sequence[Role]) -> dict[str, float]:
        parts = {}
        for role in roles:
            time = self.role_time(role)
            # A policy's replies may go on over several turns. Any other role must finish the oldest step's in one.
            parts[str(role)] = time.steady_s if self.in_turns and role.is_policy else time.alone_s
        parts["syncs"] = self._syncs_s(roles)
        if self.in_turns:
            parts["changing turns"] = sum(self._switch_s(role) for role in roles if parts[str(role)])
        return {name: seconds for name, seconds in parts.items() if seconds}

    def role_time(self, role: Role, replicas: int | None = None) -> RoleTime:
        """`replicas` is for an elastic pool, which otherwise counts as its fewest."""
        if role.kind == "learner":
            # A reward model's learner has ended before the first step.
            seconds = learning_s(role, self.work, self._speeds(role)) if role.is_policy else 0
            return RoleTime(seconds, seconds)
        settings = role.settings
        cache_bytes = cache_gb(role, self.capacities[str(role)]) * GB if role.is_vllm else 0
        engine = Engine(role, self._speeds(role), cache_bytes)
        steps_at_once = settings.staleness + 1
        replicas = replicas or role.processes
        rows = settings.batch.prompts / replicas
        most_rows = settings.rollout.concurrency / replicas
        alone_s = busy_s = 0.0
        for group in self.work.groups_served(role):
            alone_s += engine.busy_s(group, rows, min(rows, most_rows)) + engine.tail_s(group)
            busy_s += engine.busy_s(group, rows, min(steps_at_once * rows, most_rows))
        return RoleTime(alone_s, max(busy_s, alone_s / steps_at_once))

    def _speeds(self, role: Role) -> Speeds:
        capacity = self.capacities[str(role)]
        return Speeds(capacity.kind, capacity.gpus_per_node, self.pace)

    def _shared_cards(self, roles: Sequence[Role]) -> list[RolesOnGpu]:
        sharing = [role for role in roles if must_share(role)]
        return packed(sharing, {str(role): taken_gb(role, self.capacities[str(role)]) for role in sharing})

    def _switch_s(self, role: Role) -> float:
        speeds = self._speeds(role)
        return speeds.delay_s(SWITCH_S) + speeds.host_link_s(2 * sleeping_bytes(role))

    def _syncs_s(self, roles: Sequence[Role]) -> float:
        """A step's share of them. A policy's learner and its engines both stand still in a sync."""
        learners = {role.name: role for role in roles if role.is_policy and role.kind == "learner"}
        seconds = 0.0
        for engines in roles:
            if engines.kind == "engines" and engines.name in learners:
                seconds += self._sync_s(learners[engines.name], engines, roles)
        return seconds / self.work.settings.sync.every

    def _sync_s(self, learner: Role, engines: Role, roles: Sequence[Role]) -> float:
        speeds = self._speeds(learner)
        size = element_bytes(learner) * learner.shape.trained
        seconds = speeds.delay_s(SYNC_S + size / LOADED_BYTES_PER_S)
        if learner.model.learner.zero == 3:  # The workers first gather what they send.
            seconds += speeds.ring_s(size, learner.processes)
        model = engines.model.model_copy(update={"learner": learner.model.learner})  # Each role has its own sizes.
        transport = choose_transport(model, is_on_learner_gpu=self._lie_together(learner, engines, roles))
        gpus = {place_of(role): role.gpus * role.width * role.processes for role in roles}
        return seconds + transport.transfer_s(size, speeds, leaves_node=sum(gpus.values()) > speeds.gpus_per_node)

    def _lie_together(self, learner: Role, engines: Role, roles: Sequence[Role]) -> bool:
        """Whether every engine is on a card of the learner's."""
        if self.in_turns:
            return engines.processes * engines.width <= learner.processes
        cards = [set(map(str, card)) for card in self._shared_cards(roles)]
        return must_share(engines) and all(str(learner) in card for card in cards if str(engines) in card)

"""Replicas of one service. A call goes whole to the least loaded, so a group stays on one engine."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raylrl.actors.replica import Replica
from raylrl.cluster.claims import Claim
from raylrl.config.settings import Timeouts
from raylrl.waiting import all_of, within


@dataclass(frozen=True)
class Service:
    """How to start one replica."""

    role: str
    import_path: str
    arguments: tuple[Any, ...] = field(repr=False)
    claim: Claim | None = None
    """Without one, it runs on its owner's node and claims nothing: a head often offers no CPUs."""
    keys: dict[str, str] = field(default_factory=dict, repr=False)
    slots: int = 1
    """The sequences, programs or calls that it works on at once."""
    needs_weights: bool = False


@dataclass(eq=False)
class Member:
    handle: Any
    group: Any = None
    state: Literal["starting", "loaded", "serving", "leaving"] = "serving"
    load: int = 0
    calls: int = 0

    def end(self) -> None:
        ray.kill(self.handle)
        if self.group:
            ray.util.remove_placement_group(self.group)


class Pool:
    def __init__(self, service: Service, replicas: int, timeouts: Timeouts) -> None:
        self._service, self._timeouts, self._numbers = service, timeouts, itertools.count()
        self._members = [self._new_member() for _ in range(replicas)]

    @property
    def handles(self) -> list[Any]:
        return [member.handle for member in self._in_state("serving")]

    async def place(self) -> None:
        """Returns once each replica has its node."""
        await self._starting(all_of(handle.node.remote() for handle in self.handles))

    async def start(self) -> None:
        await all_of(map(self._start, self._members))

    async def call(self, method: str, *arguments: Any, load: int = 1, deadline: str = "episode_s") -> Any:
        """`load` is the call's size, in any unit that this pool's calls share. `deadline` is one of `timeouts`."""
        member = min(self._in_state("serving"), key=lambda it: it.load)
        member.load, member.calls = member.load + load, member.calls + 1
        try:
            work, timeout_s = member.handle.call.remote(method, *arguments), getattr(self._timeouts, deadline)
            return await within(timeout_s, work, role=self._service.role, setting=f"timeouts.{deadline}")
        finally:
            member.load, member.calls = member.load - load, member.calls - 1

    async def call_all(self, method: str, *arguments: Any) -> None:
        """For the rest of starting up."""
        await self._starting(all_of(handle.call.remote(method, *arguments) for handle in self.handles))

    def stop(self) -> None:
        for member in self._members:
            member.end()

    def _in_state(self, *states: str) -> list[Member]:
        return [member for member in self._members if member.state in states]

    async def _start(self, member: Member) -> None:
        service = self._service
        await self._starting(member.handle.start.remote(service.import_path, service.keys, *service.arguments))

    async def _starting(self, work: Any) -> None:
        await within(self._timeouts.start_s, work, role=self._service.role, setting="timeouts.start_s")

    def _new_member(self) -> Member:
        claim, group = self._service.claim, None
        if claim is None:
            options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        else:
            others = {name: it for name, it in claim.resources.items() if name not in ("CPU", "GPU")}
            options = {"num_cpus": claim.resources["CPU"], "num_gpus": claim.gpus, "resources": others}
            if claim.gpus > 1:  # Its tensor-parallel workers are its children, and share this one bundle.
                group = ray.util.placement_group([claim.resources], "STRICT_PACK", bundle_label_selector=[claim.labels])
                options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
            else:
                options["label_selector"] = claim.labels
        label = f"{self._service.role} {next(self._numbers)}"
        return Member(Replica.options(**options).remote(label), group)  # type: ignore[attr-defined]

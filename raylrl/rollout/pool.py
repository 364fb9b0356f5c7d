"""Replicas of one service. A call goes whole to the least loaded, so a group stays on one engine."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raylrl.actors.placement import role_resources
from raylrl.actors.replica import Replica
from raylrl.config.settings import Timeouts
from raylrl.waiting import all_of, within


@dataclass(frozen=True)
class Service:
    """How to start one replica."""

    role: str
    import_path: str
    arguments: tuple[Any, ...]
    gpus: float = 0
    node: str | None = None
    """The id of the node that it must run on."""


class Pool:
    def __init__(self, service: Service, replicas: int, timeouts: Timeouts) -> None:
        self._service, self._timeouts = service, timeouts
        resources = role_resources(service.gpus)
        options: dict[str, Any] = {"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]}
        if service.node:  # A head node often offers no CPUs.
            options |= {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(service.node, soft=False)}
        actor = Replica.options(**options)  # type: ignore[attr-defined]
        self.handles = [actor.remote(f"{service.role} {index}") for index in range(replicas)]
        self._loads = [0] * replicas

    async def start(self) -> None:
        service = self._service
        starts = (it.start.remote(service.import_path, *service.arguments) for it in self.handles)
        await within(self._timeouts.start_s, all_of(starts), role=service.role, setting="timeouts.start_s")

    async def call(self, method: str, *arguments: Any, load: int = 1, deadline: str = "episode_s") -> Any:
        """`load` is the call's size, in any unit that this pool's calls share. `deadline` is one of `timeouts`."""
        index = min(range(len(self._loads)), key=self._loads.__getitem__)
        self._loads[index] += load
        try:
            work = self.handles[index].call.remote(method, *arguments)
            timeout_s = getattr(self._timeouts, deadline)
            return await within(timeout_s, work, role=self._service.role, setting=f"timeouts.{deadline}")
        finally:
            self._loads[index] -= load

    async def call_all(self, method: str, *arguments: Any) -> None:
        """For the rest of starting up."""
        calls = all_of(handle.call.remote(method, *arguments) for handle in self.handles)
        await within(self._timeouts.start_s, calls, role=self._service.role, setting="timeouts.start_s")

    def stop(self) -> None:
        for handle in self.handles:
            ray.kill(handle)

"""One replica of a service: how it is placed, started, called and ended."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import ray

from raylrl.actors.replica import Replica
from raylrl.cluster.claims import Claim
from raylrl.cluster.losses import is_node_lost
from raylrl.config.settings import Timeouts
from raylrl.errors import Overdue, RoleFailed, RunError
from raylrl.recovery.retries import Retries
from raylrl.rollout.activity import Activity
from raylrl.waiting import Progress, within

State = Literal["starting", "loaded", "serving", "leaving", "ended"]
OF_WORK = ("start_s", "episode_s", "prepare_s")  # Work takes as long as it takes, so these deadlines time silence.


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


class Member:
    def __init__(self, service: Service, number: int, timeouts: Timeouts, state: State = "serving") -> None:
        self.service, self.timeouts, self.state = service, timeouts, state
        self.number, self.load, self.activity = number, 0, Activity()
        self.node: str | None = None
        self.trouble: str | None = None
        """What it said at its last health check, such as that its server is down."""
        self.retries: Retries | None = None
        """For its successors, if it is lost before it has served. Without any, it has no successor."""
        self.began = time.monotonic()
        self._is_node_lost: asyncio.Task[bool] | None = None
        self.handle = Replica.options(**self._options()).remote(f"{service.role} {number}")  # type: ignore[attr-defined]

    async def place(self, deadline: str = "start_s") -> None:
        self.node = await self._ask(self.handle.node.remote(), deadline, "" if self.node else "waiting for a node")

    async def start(self) -> None:
        await self.place()
        service = self.service
        work = self.handle.start.remote(service.import_path, service.keys, *service.arguments)
        try:
            await self._ask(work, "start_s", "loading", self.handle.loading_progress.remote)
        except RoleFailed as error:  # Restarting the run would only load as much again, and fail alike.
            raise RunError(str(error)) from None

    async def call(self, method: str, arguments: tuple[Any, ...], *, load: int, deadline: str, request: str) -> Any:
        self.load += load
        work = self.handle.call.remote(method, *arguments)
        try:
            with self.activity:
                return await self._ask(
                    work, deadline, request, self.handle.progress.remote if deadline in OF_WORK else None
                )
        except Overdue:
            ray.cancel(work)
            raise
        finally:
            self.load -= load

    async def check_health(self) -> None:
        self.trouble = await self._ask(self.handle.health.remote(), "health_s", "a health check")

    async def went_with_its_node(self) -> bool:
        self._is_node_lost = self._is_node_lost or asyncio.create_task(is_node_lost(self.node))
        return await asyncio.shield(self._is_node_lost)

    def end(self) -> None:
        self.state = "ended"
        ray.kill(self.handle)

    async def _ask(self, work: Any, deadline: str, request: str = "", progress: Progress | None = None) -> Any:
        role, nodes, timeout_s = self.service.role, [self.node] if self.node else [], getattr(self.timeouts, deadline)
        return await within(
            timeout_s, work, role=role, setting=f"timeouts.{deadline}", request=request, nodes=nodes, progress=progress
        )

    def _options(self) -> dict[str, Any]:
        if (claim := self.service.claim) is None:
            return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        others = {name: it for name, it in claim.resources.items() if name not in ("CPU", "GPU")}
        # Tensor-parallel workers are its children, and use its GPUs. A placement group would outlive a killed router.
        gpus, cpus = claim.gpus, claim.resources["CPU"]
        return {"num_cpus": cpus, "num_gpus": gpus, "resources": others, "label_selector": claim.labels}

"""One replica of a service: the Ray actor that hosts it, and the handle by which any process calls it."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

import ray

from raylrl.cluster.jobs import leave_uploaded_folder
from raylrl.cluster.resources import Resources
from raylrl.cluster.waiting import ProgressProbe, RetryBudget, with_deadline
from raylrl.config.supervision import Timeouts
from raylrl.errors import ReplicaLeaving, RoleException, RunError
from raylrl.imports import quick_imports
from raylrl.liveness import process_activity
from raylrl.records import Health

MAX_CALLS_AT_ONCE = 100_000  # Requests that wait for weights must never crowd out the sync that brings them.
DRAIN_POLL_S = 0.1
State = Literal["starting", "loaded", "serving", "leaving", "ended"]


@dataclass(frozen=True)
class SharedGpu:
    """A GPU that roles may share, by taking turns or by a fraction each."""

    number: int | None
    """Its place among the cards on which roles take turns, if it is one of those."""
    node: str
    gpu: str | None
    """Its name in that node's CUDA_VISIBLE_DEVICES. None if the roles are on CPUs."""


def reserved_gpu() -> SharedGpu | None:
    """In an actor: the first GPU that Ray has reserved for it, in whole or in part."""
    context = ray.get_runtime_context()
    gpus = context.get_accelerator_ids()["GPU"]
    return SharedGpu(None, context.get_node_id(), gpus[0]) if gpus else None


@dataclass(frozen=True)
class Service:
    """How to start one replica of an engine, a scorer, the sandbox, a remote model's client or a rollout worker."""

    role: str
    """Its name in messages."""
    import_path: str
    """`module:Class`, so that whoever starts it need not import torch or vLLM. The class has an async `start`."""
    arguments: tuple[Any, ...] = field(repr=False)
    resources: Resources | None = None
    """Without any, it runs on the driver's node and reserves nothing: a head node often offers no CPUs."""
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    slots: int = 1
    """The sequences, programs or calls that it works on at once."""
    needs_weights: bool = False
    """Whether it may serve only weights that a learner has sent."""


# With task events, both sides of every request would report it to the head node.
@ray.remote(max_concurrency=MAX_CALLS_AT_ONCE, concurrency_groups={"beside_loading": 1}, enable_task_events=False)
class ServiceActor:
    """The one Ray actor class that hosts a service."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._service: Any = None
        self._requests_begun = self._requests_ended = self._requests_answered = 0
        self._is_leaving = False

    def __repr__(self) -> str:
        return getattr(self, "_label", "ServiceActor")

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def gpu_ids(self) -> list[str]:
        return list(ray.get_runtime_context().get_accelerator_ids()["GPU"])

    async def start(self, import_path: str, environment: dict[str, str], *arguments: Any) -> SharedGpu | None:
        """Returns its `reserved_gpu`."""
        os.environ.update(environment)
        leave_uploaded_folder()
        module, _, name = import_path.partition(":")
        with quick_imports():
            self._service = getattr(import_module(module), name)(*arguments)
        await self._service.start()
        return reserved_gpu()

    @ray.method(concurrency_group="beside_loading")
    async def loading_progress(self) -> object:
        """This runs on a thread of its own, as loading a model blocks the actor's main one."""
        return process_activity()

    async def progress(self) -> object:
        """The value changes while requests are being answered, or while the service waits for another role."""
        return self._requests_answered, self._service.progress() if hasattr(self._service, "progress") else None

    async def health(self) -> Health:
        """Raises or hangs if the service is broken."""
        return (await self._service.health() if hasattr(self._service, "health") else None) or Health()

    async def call(self, method: str, *arguments: Any) -> Any:
        """For the driver's commands, such as the parts of a weight sync."""
        try:
            return await getattr(self._service, method)(*arguments)
        except Exception as error:  # A model's text may hold a lone surrogate, and Ray dies of sending one.
            error.args = tuple(
                it.encode(errors="backslashreplace").decode() if isinstance(it, str) else it for it in error.args
            )
            raise

    async def serve(self, method: str, *arguments: Any) -> Any:
        """For requests. A leaving engine gets no more weights, so it refuses a caller that has yet to hear of that."""
        if self._is_leaving:
            raise ReplicaLeaving
        self._requests_begun += 1
        try:
            answer = await self.call(method, *arguments)
        finally:
            self._requests_ended += 1
        self._requests_answered += 1
        return answer

    async def drain(self) -> None:
        """Refuses new requests, and returns once those in flight have ended."""
        self._is_leaving = True
        while self._requests_begun > self._requests_ended:
            await asyncio.sleep(DRAIN_POLL_S)


class Stub:
    """Stands for a service in another process. Each call of one of its methods is one RPC.

    Annotate it with the service's class, so that readers and mypy can follow the call.
    """

    def __init__(self, send: Callable[[str, tuple[Any, ...]], Awaitable[Any]]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *arguments: self._send(method, arguments)


class Replica:
    """A handle on one `ServiceActor`. Its `Pool` makes it, and sends copies to the processes that call it."""

    def __init__(self, service: Service, number: int, timeouts: Timeouts, cards: Sequence[SharedGpu] = ()) -> None:
        """With `cards`, it takes turns on those, and reserves nothing."""
        self.role, self.number, self.timeouts, self.turn_gpus = service.role, number, timeouts, cards
        self.state: State = "starting"
        self.node: str | None = None
        self.reserved_gpu: SharedGpu | None = None
        self.health = Health()
        """As of its last health check."""
        self.retries: RetryBudget | None = None
        """How often it may be replaced if it fails before it has served. None for one that only added capacity."""
        self.launched_at = time.monotonic()
        options = _on_node(cards[0].node) if cards else _actor_options(service.resources)
        self.actor = ServiceActor.options(**options).remote(f"{service.role} {number}")  # type: ignore[attr-defined]

    async def wait_for_node(self, timeout_key: str = "start_s") -> None:
        """Returns once its actor answers with its node, which needs no loaded model."""
        self.node = await self.wait(self.actor.node.remote(), timeout_key, "" if self.node else "waiting for a node")

    async def start(self, service: Service) -> None:
        await self.wait_for_node()
        gpus = ",".join(it.gpu for it in self.turn_gpus if it.gpu)
        environment = service.environment | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {})
        work = self.actor.start.remote(service.import_path, environment, *service.arguments)
        try:
            self.reserved_gpu = await self.wait(work, "start_s", "loading", self.actor.loading_progress.remote)
        except RoleException as error:  # Restarting the run would only load as much again, and fail alike.
            raise RunError(str(error)) from None

    def stub(self, timeout_key: str) -> Any:
        """Its service, for the driver's commands."""
        return Stub(lambda method, arguments: self.wait(self.actor.call.remote(method, *arguments), timeout_key))

    async def check_health(self) -> None:
        self.health = await self.wait(self.actor.health.remote(), "health_s", "a health check")

    async def wait(self, work: Any, timeout_key: str, request: str = "", progress: ProgressProbe | None = None) -> Any:
        """The result of a call to its actor. `timeout_key` names one of the `timeouts` settings."""
        timeout_s, setting, nodes = (
            getattr(self.timeouts, timeout_key),
            f"timeouts.{timeout_key}",
            [self.node] if self.node else [],
        )
        return await with_deadline(
            timeout_s, work, role=self.role, setting=setting, request=request, nodes=nodes, progress=progress
        )

    def stop(self) -> None:
        self.state = "ended"
        ray.kill(self.actor)


def _on_node(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}


def _actor_options(resources: Resources | None) -> dict[str, Any]:
    if resources is None:
        return _on_node(ray.get_runtime_context().get_node_id())
    others = {name: it for name, it in resources.bundle.items() if name not in ("CPU", "GPU")}
    # Tensor-parallel workers are the actor's child processes and use its GPUs, so it needs no placement group.
    counts = {"num_cpus": resources.bundle["CPU"], "num_gpus": resources.gpus}
    return counts | {"resources": others, "label_selector": resources.labels}

"""Owns a pool for each model and for the sandbox, started on first use. It sees every worker's calls."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from raylrl.cluster.claims import SANDBOX
from raylrl.config.models import START, ModelSettings
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.models.files import is_reward_model
from raylrl.records import BusySpans
from raylrl.report.prometheus import PoolMetrics
from raylrl.rollout.elastic_pool import ElasticPool, Reading
from raylrl.rollout.services import Services
from raylrl.waiting import stalls

PUBLISH_EVERY_S = 2


@dataclass
class Status:
    news: list[str] = field(default_factory=list)
    """Since it was last asked."""
    troubles: dict[str, str] = field(default_factory=dict)
    """For each pool that answers no call now, why."""
    stalls: list[str] = field(default_factory=list)
    unsynced: list[str] = field(default_factory=list)
    """The policies with an engine that waits to join, or to leave."""
    gpus: float = 0.0
    judge_tokens: int = 0
    """Since it was last asked."""


class Router:
    def __init__(self, settings: Settings, services: Services, reward_model: str | None = None) -> None:
        self._settings, self._services = settings, services
        self._reward_model = reward_model
        self._pools: dict[str, ElasticPool] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._metrics = PoolMetrics()
        self._judge_tokens = 0

    async def start(self) -> None:
        self._publisher = asyncio.create_task(self._publish())

    def progress(self) -> float:
        """It only waits for its pools, whose own deadlines say more. So it is at work for as long as it answers."""
        return time.monotonic()

    async def place(self, name: str) -> None:
        """Returns once the model's replicas have their nodes. They go on to load."""
        if pool := self._pool(name):
            await pool.place()

    async def open(self, name: str) -> list[Any]:
        """The model's replicas, once they are ready. A reward model that is not trained yet has none."""
        if not (pool := self._pool(name)):
            return []
        await asyncio.shield(self._starts[name])
        return pool.handles

    async def call(self, name: str, method: str, arguments: tuple[Any, ...], load: int, request: str) -> Any:
        if not (pool := self._pool(name)):
            return None
        await asyncio.shield(self._starts[name])
        started, slots = time.monotonic(), arguments[0].n if method == "generate" else 1
        try:
            result = await pool.serve(method, arguments, load=load, slots=slots, request=f"{method} for {request}")
        finally:
            self._metrics.add_call(name, time.monotonic() - started)
        if method == "answer":
            self._judge_tokens += result.prompt_tokens + result.completion_tokens
        elif method == "generate" and name not in self._services.trained and not name.endswith(START):
            self._judge_tokens += len(arguments[0].prompt_ids) + sum(len(it.token_ids) for it in result)
        return result

    async def status(self) -> Status:
        status, self._judge_tokens = Status(unsynced=await self.unsynced(), judge_tokens=self._judge_tokens), 0
        status.stalls = stalls(self._settings.timeouts.stall_s)
        for name, pool in self._pools.items():
            pool.check_alive()  # The driver may be waiting for it with no call in flight.
            status.news, pool.news = status.news + pool.news, []
            status.troubles |= {name: pool.trouble} if pool.trouble else {}
            status.gpus += pool.gpus
        return status

    async def busy_spans(self) -> BusySpans:
        return {"sandbox" if name == SANDBOX else name: pool.busy_spans() for name, pool in self._pools.items()}

    async def replace(self, name: str, model: ModelSettings) -> None:
        """Between stages, with no call in flight: the model's next replicas start from other weights."""
        self._settings = self._settings.model_copy(update={"models": self._settings.models | {name: model}})
        await self.stop(name)

    async def stop(self, name: str) -> None:
        if name in self._pools:
            self._pools.pop(name).stop()

    async def shrink_to_least(self) -> list[str]:
        for pool in self._pools.values():
            pool.resize(pool.least)
        return list(self._pools)

    async def read(self) -> dict[str, Reading]:
        return {name: pool.read() for name, pool in self._pools.items() if self._starts[name].done()}

    async def resize(self, name: str, replicas: int) -> None:
        self._pools[name].resize(replicas)

    async def unsynced(self) -> list[str]:
        return [name for name, pool in self._pools.items() if pool.wants_sync]

    async def begin_sync(self, name: str) -> list[tuple[Any, str | None]]:
        return await self._pools[name].begin_sync()

    async def evict(self, name: str, handle: Any, cause: RunError) -> None:
        self._pools[name].evict(handle, cause)

    async def end_sync(self, name: str) -> None:
        self._pools[name].end_sync()

    def _pool(self, name: str) -> ElasticPool | None:
        if name == self._reward_model and name not in self._pools and not is_reward_model(self._settings.models[name]):
            return None
        if name not in self._pools:
            service = self._services.of(name, self._settings)
            self._pools[name] = ElasticPool(service, service.claim.count if service.claim else 1, self._settings)
            self._starts[name] = asyncio.create_task(self._pools[name].start())
        return self._pools[name]

    async def _publish(self) -> None:
        while True:
            for name, reading in (await self.read()).items():
                self._metrics.show(
                    name, serving=reading.serving, coming=reading.coming, demand=self._pools[name].demand
                )
            await asyncio.sleep(PUBLISH_EVERY_S)

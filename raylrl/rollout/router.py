"""Owns a pool for each model and for the sandbox, started on first use. It sees every worker's calls."""

import asyncio
import functools
import time
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.config.settings import Settings
from raylrl.models.files import is_reward_model
from raylrl.report.prometheus import PoolMetrics
from raylrl.rollout.elastic_pool import ElasticPool, Reading
from raylrl.rollout.services import Services

PUBLISH_EVERY_S = 2


class Router:
    def __init__(self, settings: Settings, services: Services, reward_model: str | None = None) -> None:
        self._settings, self._services = settings, services
        self._reward_model, self._is_reward_model = reward_model, functools.cache(is_reward_model)
        self._pools: dict[str, ElasticPool] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._metrics = PoolMetrics()

    async def start(self) -> None:
        self._publisher = asyncio.create_task(self._publish())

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

    async def call(self, name: str, method: str, arguments: tuple[Any, ...], load: int) -> Any:
        if not await self.open(name):
            return None
        started, slots = time.monotonic(), arguments[0].n if method == "generate" else 1
        try:
            return await self._pools[name].serve(method, arguments, load=load, slots=slots)
        finally:
            self._metrics.add_call(name, time.monotonic() - started)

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

    async def wants_sync(self) -> bool:
        return any(self._pools[name].wants_sync for name in self._services.trained)

    async def begin_sync(self, name: str) -> list[Any]:
        return await self._pools[name].begin_sync()

    async def end_sync(self, name: str) -> None:
        self._pools[name].end_sync()

    def _pool(self, name: str) -> ElasticPool | None:
        if name == self._reward_model and not self._is_reward_model(str(self._settings.models[name].path)):
            return None
        if name not in self._pools:
            service = self._services.of(name, self._settings)
            self._pools[name] = ElasticPool(
                service, service.claim.count if service.claim else 1, self._settings.timeouts
            )
            self._starts[name] = asyncio.create_task(self._pools[name].start())
        return self._pools[name]

    async def _publish(self) -> None:
        while True:
            for name, reading in (await self.read()).items():
                self._metrics.show(
                    name, serving=reading.serving, coming=reading.coming, demand=self._pools[name].demand
                )
            await asyncio.sleep(PUBLISH_EVERY_S)

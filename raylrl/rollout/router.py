"""Owns a pool for each model, started on first use. Every worker's calls pass through here, so it sees all load."""

import asyncio
from collections.abc import Collection
from typing import Any

from raylrl.config.settings import Settings
from raylrl.rollout.pool import Pool, Service

ENGINES = {
    "vllm": "raylrl.actors.vllm_engine:VllmEngine",
    "transformers": "raylrl.actors.transformers_engine:TransformersEngine",
}


class Router:
    def __init__(
        self, settings: Settings, trained: Collection[str], scorers: Collection[str], api_keys: dict[str, str]
    ) -> None:
        self._settings, self._trained, self._scorers, self._api_keys = settings, trained, scorers, api_keys
        self._pools: dict[str, Pool] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        pass

    async def open(self, name: str) -> list[Any]:
        """The model's replicas, once they are ready."""
        if name not in self._pools:
            model = self._settings.models[name]
            self._pools[name] = Pool(self._service(name), 1 if model.url else model.replicas, self._settings.timeouts)
            self._starts[name] = asyncio.create_task(self._pools[name].start())
        await asyncio.shield(self._starts[name])
        return self._pools[name].handles

    async def call(self, name: str, method: str, arguments: tuple[Any, ...], load: int) -> Any:
        await self.open(name)
        return await self._pools[name].call(method, *arguments, load=load)

    def _service(self, name: str) -> Service:
        settings, model = self._settings, self._settings.models[name]
        if model.url:
            arguments = name, settings, self._api_keys.get(name)
            return Service(f"The client of {name}", "raylrl.actors.remote:RemoteModel", arguments)
        if name in self._scorers:
            return Service(f"The scorer {name}", "raylrl.actors.scorer:EncoderScorer", (name, settings), model.gpus)
        return Service(
            role=f"The {model.engine_name} engine of {name}",
            import_path=ENGINES[model.engine_name],
            arguments=(name, settings, name in self._trained),
            gpus=model.gpus * model.tensor_parallel,
        )

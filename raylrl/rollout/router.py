"""Owns a pool for each model and for the sandbox, started on first use. It sees every worker's calls."""

import asyncio
import functools
from collections.abc import Collection
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.config.settings import Settings
from raylrl.models.files import is_reward_model
from raylrl.rollout.pool import Pool, Service
from raylrl.rollout.tools import SANDBOX

ENGINES = {
    "vllm": "raylrl.actors.vllm_engine:VllmEngine",
    "transformers": "raylrl.actors.transformers_engine:TransformersEngine",
}


class Router:
    def __init__(
        self,
        settings: Settings,
        trained: Collection[str],
        scorers: Collection[str],
        api_keys: dict[str, str],
        reward_model: str | None = None,
        home: str | None = None,
    ) -> None:
        """`home` is the driver's node, which can see the run folder."""
        self._home = home
        self._reward_model, self._is_reward_model = reward_model, functools.cache(is_reward_model)
        self._settings, self._trained, self._scorers, self._api_keys = settings, trained, scorers, api_keys
        self._pools: dict[str, Pool] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        pass

    async def open(self, name: str) -> list[Any]:
        """The model's replicas, once they are ready. A reward model that is not trained yet has none."""
        if name == self._reward_model and not self._is_reward_model(str(self._settings.models[name].path)):
            return []
        if name not in self._pools:
            self._pools[name] = Pool(self._service(name), self._replicas(name), self._settings.timeouts)
            self._starts[name] = asyncio.create_task(self._pools[name].start())
        await asyncio.shield(self._starts[name])
        return self._pools[name].handles

    async def call(self, name: str, method: str, arguments: tuple[Any, ...], load: int) -> Any:
        return await self._pools[name].call(method, *arguments, load=load) if await self.open(name) else None

    async def replace(self, name: str, model: ModelSettings) -> None:
        """Between stages, with no call in flight: the model's next replicas start from other weights."""
        self._settings = self._settings.model_copy(update={"models": self._settings.models | {name: model}})
        if name in self._pools:
            self._pools.pop(name).stop()

    def _replicas(self, name: str) -> int:
        if name == SANDBOX:
            return self._settings.sandbox.min_replicas
        model = self._settings.models[name]
        return 1 if model.url else model.min_replicas

    def _service(self, name: str) -> Service:
        if name == SANDBOX:
            return Service("The sandbox", "raylrl.actors.sandbox:SandboxService", (self._settings,))
        settings, model = self._settings, self._settings.models[name]
        if model.url:
            arguments = name, settings, self._api_keys.get(name)
            return Service(
                f"The client of {name}", "raylrl.actors.remote.model:RemoteModel", arguments, node=self._home
            )
        if name in self._scorers:
            return Service(f"The scorer {name}", "raylrl.actors.scorer:ScorerService", (name, settings), model.gpus)
        return Service(
            role=f"The {model.engine_name} engine of {name}",
            import_path=ENGINES[model.engine_name],
            arguments=(name, settings, name in self._trained),
            gpus=model.gpus * model.tensor_parallel,
        )

"""The driver's side of a weight sync.

check    each engine stops admitting requests, and compares the manifest's names and shapes with its own
send     by broadcast, or through Ray's object store
verify   each engine scores a fixed text, and serves again only if its log-probs are the learner's
"""

import time
from collections.abc import Sequence
from typing import Any, Protocol

from raylrl.config.models import ModelSettings
from raylrl.config.settings import Settings
from raylrl.errors import SyncError
from raylrl.sync.manifest import Manifest
from raylrl.waiting import all_of, within

PROBE_TEXT = "The rain had stopped by noon, so we walked to the market and bought 3 kilos of apples. Was that enough?"


class Sender(Protocol):
    async def call(self, command: str, *arguments: Any, deadline: str = ...) -> Any: ...


def can_broadcast(model: ModelSettings) -> bool:
    """NCCL refuses two members on one GPU, and no backend joins a GPU to a CPU. Adapters are too small to gain."""
    return not model.lora.rank and model.gpus == model.learner.gpus and model.gpus in (0, 1)


class Publisher:
    def __init__(self, name: str, settings: Settings, learner: Sender, probe: list[int]):
        self._name, self._settings, self._learner, self._probe = name, settings, learner, probe
        self._engines: list[Any] = []
        self._model = settings.models[name]
        self.manifest: Manifest
        self.send_s = 0.0

    async def connect(self, engines: Sequence[Any]) -> None:
        """Between syncs. If these are other engines than before, the broadcast's group is built anew."""
        if list(engines) == self._engines:
            return
        self._engines = list(engines)
        self.manifest = await self._ask_learner("manifest", int(self._settings.sync.bucket_mb * 2**20))
        if not can_broadcast(self._model):
            return
        timeout_s, width = self._settings.timeouts.sync_s, self._model.tensor_parallel
        address = await self._ask_learner("host_channel", timeout_s)
        size = 1 + len(self._engines) * width
        joins = [
            self._ask(i, "join_channel", address, 1 + i * width, size, timeout_s) for i in range(len(self._engines))
        ]
        await all_of([self._ask_learner("join_channel", size, timeout_s), *joins])

    async def publish(self, version: int) -> float:
        """Gives every engine the learner's weights. Returns the largest mean gap between their log-probs."""
        expected = await self._ask_learner("probe", self._probe)
        await self._ask_engines("check", self.manifest)
        started = time.monotonic()
        if can_broadcast(self._model):
            receive = self._ask_engines("receive", version, self.manifest, None)
            await all_of([self._ask_learner("broadcast", self.manifest), receive])
        else:
            await self._ask_engines("receive", version, self.manifest, await self._ask_learner("put", self.manifest))
        self.send_s = time.monotonic() - started
        return max(await self._ask_engines("verify", self._probe, expected, self._settings.sync.max_gap))

    async def _ask_learner(self, command: str, *arguments: Any) -> Any:
        return await self._learner.call(command, *arguments, deadline="sync_s")

    async def _ask_engines(self, method: str, *arguments: Any) -> list[Any]:
        return await all_of(self._ask(index, method, *arguments) for index in range(len(self._engines)))

    async def _ask(self, index: int, method: str, *arguments: Any) -> Any:
        role = f"Engine {index} of {self._name}"
        work = self._engines[index].call.remote(method, *arguments)
        try:
            return await within(self._settings.timeouts.sync_s, work, role=role, setting="timeouts.sync_s")
        except SyncError as error:
            raise SyncError(f"{role} refuses the weight sync: {error}.") from None

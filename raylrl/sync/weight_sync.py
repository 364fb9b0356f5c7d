"""The driver's side of a weight sync.

begin    each engine stops admitting requests, and compares the layout's names and shapes with its own
send     by broadcast, or through Ray's object store
verify   each engine serves again only if its checksums, and its log-probs on a fixed text, are the learner's

An engine that fails in any of these is replaced. If all of them reject the weights, the run ends.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from raylrl.cluster.replica import Replica
from raylrl.config.models import ModelSettings
from raylrl.config.settings import Settings
from raylrl.errors import ChannelBroken, EngineFailure, RoleFailure, RunError, SyncError
from raylrl.sync.layout import WeightLayout

PROBE_TEXT = "The rain had stopped by noon, so we walked to the market and bought 3 kilos of apples. Was that enough?"
NCCL_OVER_TCP = "NET/Socket"


class Sender(Protocol):
    @property
    def nodes(self) -> list[str]: ...

    async def call(self, command: str, *arguments: Any, timeout_key: str = ...) -> Any: ...


def can_broadcast(model: ModelSettings) -> bool:
    """NCCL refuses two members on one GPU, and no backend joins a GPU to a CPU. Adapters are too small to gain."""
    if model.lora.rank or bool(model.gpus) != bool(model.learner.gpus):
        return False
    return model.gpus in (0, 1) or (model.learner.gpus == 1 and model.max_replicas == 1)


class WeightSync:
    def __init__(
        self, name: str, settings: Settings, learner: Sender, probe: list[int], evict: Callable[[Any, RunError], None]
    ) -> None:
        """`probe` is the token ids that log-probs are compared on. `evict` is the engines' `Pool.fail`."""
        self._name, self._settings, self._learner, self._probe, self._evict = name, settings, learner, probe, evict
        self._engines: list[Replica] = []
        self._model = settings.models[name]
        self.broadcasts = can_broadcast(self._model)
        self.layout: WeightLayout
        self._transport, self._send_s = "", 0.0

    def describe(self) -> str:
        """A phrase on the last sync. Its time includes gathering the weights and loading them."""
        gb, nodes = self.layout.bytes / 1e9, len({*(it.node for it in self._engines), *self._learner.nodes})
        way = f"by broadcast over {self._transport}" if self.broadcasts else "through Ray's object store"
        text = f"{gb:.3g} GB went to {_counted(len(self._engines), 'engine')} {way}, on {_counted(nodes, 'node')}"
        advice = ". NCCL uses plain TCP between nodes. If they have InfiniBand or EFA, see cluster/README.md"
        return f"{text}, at {gb / self._send_s:.3g} GB/s{advice * (NCCL_OVER_TCP in self._transport)}"

    async def connect(self, engines: list[Replica]) -> None:
        """Call it between syncs. If these are other engines than before, the broadcast's group is built anew."""
        if engines == self._engines:
            return
        self._engines = engines
        self.layout = await self._ask_learner("layout")
        if not self.broadcasts:
            return
        # It gives up before the driver would give up on the learner.
        timeout_s, width = self._settings.timeouts.sync_s / 2, self._model.tensor_parallel
        address = await self._ask_learner("host_channel", timeout_s)
        size = 1 + len(engines) * width
        joins = [self._ask(it, "join_channel", address, 1 + i * width, size, timeout_s) for i, it in enumerate(engines)]
        self._transport = await self._together(self._ask_learner("join_channel", size, timeout_s), joins)

    async def send(self, version: int) -> float:
        """Gives every engine the learner's weights. Returns the worst engine's mean log-prob gap to the learner."""
        expected = await self._ask_learner("weight_probe", self._probe)
        await self._ask_engines("begin_sync", self.layout)
        started = time.monotonic()
        if self.broadcasts:
            receipts = [self._ask(it, "receive", version, self.layout, None) for it in self._engines]
            await self._together(self._ask_learner("broadcast", self.layout), receipts)
        else:
            await self._ask_engines("receive", version, self.layout, await self._ask_learner("put", self.layout))
        self._send_s = time.monotonic() - started
        return max(await self._ask_engines("verify", expected, self._settings.sync.max_gap))

    async def _ask_learner(self, command: str, *arguments: Any) -> Any:
        return await self._learner.call(command, *arguments, timeout_key="sync_s")

    async def _ask_engines(self, method: str, *arguments: Any) -> list[Any]:
        asked = (self._ask(engine, method, *arguments) for engine in self._engines)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        faults = {engine: it for engine, it in zip(self._engines, answers, strict=True) if isinstance(it, RunError)}
        if all(isinstance(it, SyncError) for it in answers):  # Then the fault is in what they were sent.
            raise answers[0]
        if faults:
            self._drop(faults)
            raise EngineFailure(str(next(iter(faults.values()))))
        return answers

    async def _together(self, sending: Awaitable[Any], receiving: Sequence[Awaitable[Any]]) -> Any:
        """The sender's answer.

        If one fails, the rest would wait for it. Ending the engines that are not through frees the learner too.
        """
        sender, *receivers = futures = [asyncio.ensure_future(it) for it in (sending, *receiving)]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
            faults = [it for future in (*receivers, sender) if future.done() and (it := future.exception())]
            if not faults:
                return sender.result()
            cause, pairs = RunError(str(faults[0])), zip(self._engines, receivers, strict=True)
            stuck = [engine for engine, it in pairs if not it.done() or it.exception()]
            self._drop(dict.fromkeys(stuck, cause))
            with suppress(ChannelBroken):
                await sender
            raise EngineFailure(str(cause)) if stuck else RoleFailure(str(cause))
        finally:
            for future in futures:
                if not future.cancel() and not future.cancelled():
                    future.exception()  # Marks it as seen.

    def _drop(self, causes: dict[Replica, RunError]) -> None:
        for engine, cause in causes.items():
            self._evict(engine.actor, cause)

    async def _ask(self, engine: Replica, method: str, *arguments: Any) -> Any:
        try:
            return await engine.wait(engine.actor.call.remote(method, *arguments), "sync_s", f"{method} in a sync")
        except SyncError as error:
            raise SyncError(f"{engine.role} refuses the weight sync: {error}.") from None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

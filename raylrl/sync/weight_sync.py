"""The driver's side of a weight sync.

begin    each engine stops admitting requests, and compares the layout's names and shapes with its own
send     by broadcast, by IPC to engines on the learner's own cards, or through Ray's object store
verify   each engine serves again only if its checksums, and its log-probs on a fixed text, are the learner's

An engine that fails in any of these is replaced. If all of them reject the weights, the run ends.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Protocol

from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica
from raylrl.cluster.turns import Sleeper, Turns
from raylrl.config.models import ModelSettings
from raylrl.config.settings import Settings
from raylrl.errors import ChannelBroken, EngineFailure, RoleFailure, RunError, SyncError
from raylrl.sync.layout import WeightLayout

PROBE_TEXT = "The rain had stopped by noon, so we walked to the market and bought 3 kilos of apples. Was that enough?"
NCCL_OVER_TCP = "NET/Socket"


class Sender(Sleeper, Protocol):
    @property
    def nodes(self) -> list[str]: ...

    def turn(self) -> AbstractAsyncContextManager[None]: ...

    async def sleep(self, *, keeps_weights: bool = ...) -> None: ...

    async def command(self, command: str, *arguments: Any, timeout_key: str = ...) -> Any: ...


def can_stream(model: ModelSettings) -> bool:
    """Whether weights can go straight from device to device, by broadcast or by IPC.

    NCCL refuses two members on one GPU, and no backend joins a GPU to a CPU. Adapters are too small to gain.
    """
    if model.lora.rank or bool(model.gpus) != bool(model.learner.gpus):
        return False
    return model.gpus in (0, 1) or (model.learner.gpus == 1 and model.max_replicas == 1)


class WeightSync:
    def __init__(
        self, name: str, settings: Settings, learner: Sender, probe: list[int], pool: Callable[[], Pool], turns: Turns
    ) -> None:
        """`probe` is the token ids that log-probs are compared on. `pool` gives the engines' present one."""
        self._name, self._settings, self._learner, self._probe = name, settings, learner, probe
        self._pool, self._turns = pool, turns
        self._apart: list[Replica] = []  # Those engines that do not take turns.
        self._engines: list[Replica] = []
        self._model = settings.models[name]
        self.streams = can_stream(self._model)
        self.layout: WeightLayout
        self._transport, self._send_s = "", 0.0
        self.is_transferring = False
        """Whether engines may be waiting for the learner, or half awake. It stays set if a sync breaks off there."""

    def describe(self) -> str:
        """A phrase on the last sync. Its time includes gathering the weights and loading them."""
        gb, nodes = self.layout.bytes / 1e9, len({*(it.node for it in self._engines), *self._learner.nodes})
        ways = ["by IPC"] * (self._apart != self._engines) + [f"by broadcast over {self._transport}"] * bool(
            self._apart
        )
        way = " and ".join(ways) if self.streams else "through Ray's object store"
        text = f"{gb:.3g} GB went to {_counted(len(self._engines), 'engine')} {way}, on {_counted(nodes, 'node')}"
        advice = ". NCCL uses plain TCP between nodes. If they have InfiniBand or EFA, see cluster/README.md"
        return f"{text}, at {gb / self._send_s:.3g} GB/s{advice * (NCCL_OVER_TCP in self._transport)}"

    async def connect(self, engines: list[Replica]) -> None:
        """Call it between syncs. If these are other engines than before, the broadcast's group is built anew."""
        if engines == self._engines:
            return
        self._engines, self._apart = engines, [it for it in engines if not it.cards]
        async with self._learner.turn():
            self.layout = await self._ask_learner("layout")
            if self.streams and self._apart:
                await self._build_broadcast(self._apart)

    async def _build_broadcast(self, engines: list[Replica]) -> None:
        # It gives up before the driver would give up on the learner.
        timeout_s, width = self._settings.timeouts.sync_s / 2, self._model.tensor_parallel
        address = await self._ask_learner("host_channel", timeout_s)
        size = 1 + len(engines) * width
        joins = {
            it: self._ask(it, "join_channel", address, 1 + i * width, size, timeout_s) for i, it in enumerate(engines)
        }
        self.is_transferring = True
        self._transport = await self._together(self._ask_learner("join_channel", size, timeout_s), joins)
        self.is_transferring = False

    async def send(self, version: int) -> float:
        """Gives every engine the learner's weights. Returns the worst engine's mean log-prob gap to the learner."""
        colocated, stored = [it for it in self._engines if it.cards], None
        async with self._learner.turn():
            expected = await self._ask_learner("weight_probe", self._probe)
            await self._ask_engines(self._engines, "begin_sync", self.layout)
            started, self.is_transferring = time.monotonic(), True
            if not self.streams:
                stored = await self._ask_learner("put", self.layout)
            if self.streams and self._apart:
                await self._stream(self._apart, version, "broadcast")
            if self.streams and colocated:
                await self._hand_over(colocated, version)
        async with self._pool().turn():
            if stored is not None:
                await self._ask_engines(self._engines, "receive", version, self.layout, stored)
            self._send_s, self.is_transferring = time.monotonic() - started, False
            return max(await self._ask_engines(self._engines, "verify", expected, self._settings.sync.max_gap))

    async def _hand_over(self, engines: list[Replica], version: int) -> None:
        """The cards hold both copies of the weights meanwhile, and neither an optimiser nor a cache."""
        self._turns.begin_handover(self._pool())
        await self._learner.sleep(keeps_weights=True)
        await self._pool().wake(only_weights=True)
        listening = zip(engines, await self._ask_engines(engines, "listen"), strict=True)
        addresses = {card.number: it for engine, own in listening for card, it in zip(engine.cards, own, strict=True)}
        await self._stream(engines, version, "hand_over", addresses)

    async def _stream(self, engines: list[Replica], version: int, command: str, *arguments: Any) -> None:
        receipts = {it: self._ask(it, "receive", version, self.layout, None) for it in engines}
        await self._together(self._ask_learner(command, self.layout, *arguments), receipts)

    async def _ask_learner(self, command: str, *arguments: Any) -> Any:
        return await self._learner.command(command, *arguments, timeout_key="sync_s")

    async def _ask_engines(self, engines: list[Replica], method: str, *arguments: Any) -> list[Any]:
        asked = (self._ask(engine, method, *arguments) for engine in engines)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        faults = {engine: it for engine, it in zip(engines, answers, strict=True) if isinstance(it, RunError)}
        if all(isinstance(it, SyncError) for it in answers):  # Then the fault is in what they were sent.
            raise answers[0]
        if faults:
            self._drop(faults)
            raise EngineFailure(str(next(iter(faults.values()))))
        return answers

    async def _together(self, sending: Awaitable[Any], receiving: Mapping[Replica, Awaitable[Any]]) -> Any:
        """The sender's answer.

        If one fails, the rest would wait for it. Ending the engines that are not through frees the learner too.
        """
        sender, *receivers = futures = [asyncio.ensure_future(it) for it in (sending, *receiving.values())]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
            faults = [it for future in (*receivers, sender) if future.done() and (it := future.exception())]
            if not faults:
                return sender.result()
            cause, pairs = RunError(str(faults[0])), zip(receiving, receivers, strict=True)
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
            self._pool().fail(engine.actor, cause)

    async def _ask(self, engine: Replica, method: str, *arguments: Any) -> Any:
        try:
            return await engine.wait(engine.actor.call.remote(method, *arguments), "sync_s", f"{method} in a sync")
        except SyncError as error:
            raise SyncError(f"{engine.role} refuses the weight sync: {error}.") from None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

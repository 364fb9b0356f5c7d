"""The driver's side of a weight sync.

begin    each engine stops admitting requests, and compares the layout's names and shapes with its own
send     by broadcast, by IPC to engines on the learner's own cards, or through Ray's object store
verify   each engine serves again only if its checksums, and its log-probs on a fixed text, are the learner's

An engine that fails in any of these is replaced. If all of them reject the weights, the run ends.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Card, Replica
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

    async def reserved_cards(self) -> list[Card]: ...

    async def sleep(self, *, keeps_weights: bool = ...) -> None: ...

    async def command(self, command: str, *arguments: Any, timeout_key: str = ...) -> Any: ...


def can_broadcast(model: ModelSettings) -> bool:
    """Whether weights can be broadcast to the engines that lie on other cards than the learner.

    NCCL refuses two members on one GPU, and engines with a fraction each may lie on one.
    """
    return _goes_between_devices(model) and (
        model.gpus in (0, 1) or (model.learner.gpus == 1 and model.max_replicas == 1)
    )


def _goes_between_devices(model: ModelSettings) -> bool:
    """No backend joins a GPU to a CPU, and adapters are too small to gain."""
    return not model.lora.rank and bool(model.gpus) == bool(model.learner.gpus)


@dataclass
class Routes:
    """The engines, by the way in which each gets its weights."""

    ipc: list[Replica] = field(default_factory=list)
    broadcast: list[Replica] = field(default_factory=list)
    store: list[Replica] = field(default_factory=list)


class WeightSync:
    def __init__(
        self, name: str, settings: Settings, learner: Sender, probe: list[int], pool: Callable[[], Pool], turns: Turns
    ) -> None:
        """`probe` is the token ids that log-probs are compared on. `pool` gives the engines' present one."""
        self._name, self._settings, self._learner, self._probe = name, settings, learner, probe
        self._pool, self._turns = pool, turns
        self._engines: list[Replica] = []
        self._shared_cards: dict[Replica, Sequence[Card]] = {}  # Of each engine that lies on the learner's cards.
        self._model = settings.models[name]
        self.streams = _goes_between_devices(self._model)
        """If this is false, every engine gets its weights through Ray's object store."""
        self.layout: WeightLayout
        self._transport, self._send_s = "", 0.0
        self.is_transferring = False
        """Whether engines may be waiting for the learner, or half awake. It stays set if a sync breaks off there."""

    def describe(self) -> str:
        """A phrase on the last sync. Its time includes gathering the weights and loading them."""
        routes, ways = self._routes(), []
        if routes.ipc:
            ways.append("by IPC")
        if routes.broadcast:
            ways.append(f"by broadcast over {self._transport}")
        if routes.store:
            ways.append("through Ray's object store")
        gb = self.layout.bytes / 1e9
        engines = _counted(len(self._engines), "engine")
        nodes = _counted(len({*(engine.node for engine in self._engines), *self._learner.nodes}), "node")
        text = f"{gb:.3g} GB went to {engines} {' and '.join(ways)}, on {nodes}, at {gb / self._send_s:.3g} GB/s"
        if NCCL_OVER_TCP in self._transport:
            text += ". NCCL uses plain TCP between nodes. If they have InfiniBand or EFA, see cluster/README.md"
        return text

    async def connect(self, engines: list[Replica]) -> None:
        """Call it between syncs. If these are other engines than before, the broadcast's group is built anew."""
        if engines == self._engines:
            return
        self._engines = engines
        self._shared_cards = await self._find_shared_cards(engines)
        async with self._learner.turn():
            self.layout = await self._ask_learner("layout")
            if receivers := self._routes().broadcast:
                await self._build_broadcast(receivers)

    async def _find_shared_cards(self, engines: list[Replica]) -> dict[Replica, Sequence[Card]]:
        """An engine shares the learner's cards if they take turns, or if Ray has given both a fraction of one GPU."""
        found = {engine: engine.cards for engine in engines if engine.cards}
        if self.streams and 0 < self._model.gpus < 1 and self._model.tensor_parallel == 1:
            learner_cards = await self._learner.reserved_cards()
            for engine in engines:
                if engine.reserved_card in learner_cards:
                    found[engine] = [engine.reserved_card]
        return found

    def _routes(self) -> Routes:
        routes = Routes()
        for engine in self._engines:
            if self.streams and engine in self._shared_cards:
                routes.ipc.append(engine)
            elif self.streams and can_broadcast(self._model):
                routes.broadcast.append(engine)
            else:
                routes.store.append(engine)
        return routes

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
        routes = self._routes()
        async with self._learner.turn():
            expected = await self._ask_learner("weight_probe", self._probe)
            await self._ask_engines(self._engines, "begin_sync", self.layout)
            started, self.is_transferring = time.monotonic(), True
            if routes.store:
                stored = await self._ask_learner("put", self.layout)
            if routes.broadcast:
                await self._stream(routes.broadcast, version, "broadcast")
            if routes.ipc:
                await self._hand_over(routes.ipc, version)
        async with self._pool().turn():
            if routes.store:
                await self._ask_engines(routes.store, "receive", version, self.layout, stored)
            self._send_s, self.is_transferring = time.monotonic() - started, False
            return max(await self._ask_engines(self._engines, "verify", expected, self._settings.sync.max_gap))

    async def _hand_over(self, engines: list[Replica], version: int) -> None:
        """Under turns, the cards hold both copies of the weights meanwhile, and neither an optimiser nor a cache."""
        if self._settings.takes_turns(self._name):
            self._turns.begin_handover(self._pool())
            await self._learner.sleep(keeps_weights=True)
            await self._pool().wake(only_weights=True)
        addresses = defaultdict[Card, list[str]](list)
        for engine, listening in zip(engines, await self._ask_engines(engines, "listen"), strict=True):
            for card, address in zip(self._shared_cards[engine], listening, strict=True):
                addresses[card].append(address)
        await self._stream(engines, version, "hand_over", dict(addresses))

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

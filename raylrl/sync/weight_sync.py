"""A weight sync as the driver runs it: a policy's engines get the weights that its learner has trained.

    begin    each engine stops admitting requests, and compares the names and shapes to be sent with its own
    send     each engine gets the weights by the transport that `raylrl.sync.routes` chooses for it
    verify   each engine serves again only if its checksums, and its log-probs on a fixed text, are the learner's

An engine that fails in any of these steps is replaced. If all the engines reject the weights, the run ends.

A *transport* is one way to move the weights, such as an NCCL broadcast. The engines of one model are a *pool*, and each
is a *replica*. A colocated learner *takes turns* with its engines on the same GPUs: entering `turn()` waits until the
learner or the pool has the GPUs. Without colocation, `turn()` does nothing.
"""

import time
from collections.abc import Callable, Sequence

from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica, SharedGpu
from raylrl.cluster.turns import Turns
from raylrl.config.settings import Settings
from raylrl.sync.layout import WeightLayout
from raylrl.sync.link import LearnerHandle, SyncLink
from raylrl.sync.routes import TRANSPORTS, LocalTransports, choose_transport
from raylrl.sync.transport import Transport

PROBE_TEXT = "The rain had stopped by noon, so we walked to the market and bought 3 kilos of apples. Was that enough?"
BYTES_PER_GB = 1e9


class WeightSync:
    """Sends one policy's weights to its engines, as often as it is asked to."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        learner: LearnerHandle,
        probe: list[int],
        pool: Callable[[], Pool],
        turns: Turns,
    ) -> None:
        """`probe` is the token ids on which log-probs are compared. `pool` returns the engines' present pool."""
        self.candidate_transports: Sequence[type[Transport]] = TRANSPORTS
        """The transports to choose from. `raylrl selftest` narrows this list, to try a less preferred one."""
        self.layout: WeightLayout
        """Which tensors are sent, and in which buckets. `connect` gets it from the learner."""
        self._link = SyncLink(name, settings, learner, pool, turns)
        self._transports = LocalTransports()
        self._probe_ids = probe
        self._max_gap = settings.sync.max_gap
        self._engines: list[Replica] = []
        self._last_send_s = 0.0

    @property
    def is_transferring(self) -> bool:
        """Whether engines may be waiting for the learner, or be only partly on their GPUs.

        This stays true if a sync breaks off in that state.
        """
        return self._link.is_transferring

    async def connect(self, engines: list[Replica]) -> None:
        """Sets which engines `send` reaches. If they differ from those of the last call, the transports reconnect.

        A call that fails is never repeated with the same engines. After `EngineFailure`, one of them has left the
        pool. After any other error, the run ends or restarts with a new `WeightSync`.
        """
        if engines == self._engines:
            return
        self._engines = engines
        self._link.shared_gpus_by_engine = await self._find_shared_gpus(engines)
        async with self._link.learner.turn():
            self.layout = await self._link.command_learner("weight_layout")
            for transport, receivers in self._engines_by_transport().items():
                await transport.connect(self._link, receivers)

    async def send(self, version: int) -> float:
        """Gives every engine the learner's weights. Returns the worst engine's mean log-prob gap to the learner."""
        link = self._link
        engines_by_transport = self._engines_by_transport()
        later_deliveries = []  # These say where a transport has left weights, which the engines fetch in their turn.
        async with link.learner.turn():
            expected = await link.command_learner("weight_probe", self._probe_ids)
            await link.command_engines(self._engines, "begin_sync", self.layout)
            started_at = time.monotonic()
            link.is_transferring = True
            for transport in sorted(engines_by_transport, key=lambda transport: transport.sends_last):
                delivery = await transport.send(link, engines_by_transport[transport], version, self.layout)
                if delivery is not None:
                    later_deliveries.append((engines_by_transport[transport], delivery))

        async with link.pool().turn():
            for receivers, delivery in later_deliveries:
                await link.command_engines(receivers, "receive", version, delivery)
            self._last_send_s = time.monotonic() - started_at
            link.is_transferring = False
            gaps = await link.command_engines(self._engines, "verify", expected, self._max_gap)
        return max(gaps)

    def describe(self) -> str:
        """Returns a sentence on the last sync, with no full stop. The speed in it includes gathering and loading."""
        size_gb = self.layout.total_bytes / BYTES_PER_GB
        ways = " and ".join(transport.describe() for transport in self._engines_by_transport())
        node_ids = {engine.node for engine in self._engines} | set(self._link.learner.nodes)
        engines = _count_with_noun(len(self._engines), "engine")
        nodes = _count_with_noun(len(node_ids), "node")
        text = f"{size_gb:.3g} GB went to {engines} {ways}, on {nodes}, at {size_gb / self._last_send_s:.3g} GB/s"
        for transport in self._transports.by_name.values():
            advice = transport.speed_advice()
            if advice:
                text += f". {advice}"
        return text

    async def _find_shared_gpus(self, engines: list[Replica]) -> dict[Replica, Sequence[SharedGpu]]:
        """Returns the GPUs of each engine that is on the learner's GPUs.

        An engine is there if the two take turns, or if Ray has given each of them a fraction of the same GPU.
        """
        shared_gpus = {engine: engine.turn_gpus for engine in engines if engine.turn_gpus}
        model = self._link.model_settings
        has_fraction_of_gpu = 0 < model.gpus < 1
        if has_fraction_of_gpu and model.tensor_parallel == 1:
            learner_gpus = await self._link.learner.reserved_gpus()
            for engine in engines:
                if engine.reserved_gpu in learner_gpus:
                    shared_gpus[engine] = [engine.reserved_gpu]
        return shared_gpus

    def _engines_by_transport(self) -> dict[Transport, list[Replica]]:
        """Returns the engines that each transport serves, in order of preference. An unused transport is left out."""
        engines_by_name: dict[str, list[Replica]] = {transport.name: [] for transport in self.candidate_transports}
        for engine in self._engines:
            is_on_learner_gpu = engine in self._link.shared_gpus_by_engine
            chosen = choose_transport(
                self._link.model_settings, is_on_learner_gpu=is_on_learner_gpu, candidates=self.candidate_transports
            )
            engines_by_name[chosen.name].append(engine)
        return {self._transports.by_name[name]: engines for name, engines in engines_by_name.items() if engines}


def _count_with_noun(count: int, noun: str) -> str:
    """Returns, for example, "1 engine" or "2 engines"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"

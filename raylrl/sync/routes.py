"""The list of transports (ways to move weights from a learner to its engines), and the choice among them.

A weight sync, the estimate of a step's time and `raylrl selftest` all ask `choose_transport`, so they cannot
disagree. Importing this file imports neither torch nor Ray.

A `Delivery` is the message that tells an engine which transport brings it new weights, and how to find them.
"""

from collections.abc import Sequence
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.sync.broadcast import BroadcastTransport
from raylrl.sync.ipc import IpcTransport
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.sync.transport import EngineProcess, LearnerProcess, NamedTensors, Transport

# In order of preference. The last can serve any engine.
TRANSPORTS: Sequence[type[Transport]] = (IpcTransport, BroadcastTransport, ObjectStoreTransport)


def choose_transport(
    model: ModelSettings, *, is_on_learner_gpu: bool, candidates: Sequence[type[Transport]] = TRANSPORTS
) -> type[Transport]:
    """Returns the first of `candidates` that can reach an engine of `model`.

    `is_on_learner_gpu` says whether the engine is colocated with its learner: the two either alternate on the same
    GPUs, or have a fraction of one GPU each.
    """
    for transport in candidates:
        if transport.can_reach_engine(model, is_on_learner_gpu=is_on_learner_gpu):
            return transport
    names = ", ".join(transport.name for transport in candidates)
    raise ValueError(f"None of these transports can reach the engine: {names}.")


class LocalTransports:
    """One process's instance of each transport. An instance keeps its connections from one sync to the next."""

    def __init__(self) -> None:
        self.by_name: dict[str, Transport] = {transport.name: transport() for transport in TRANSPORTS}

    def run(self, call: TransportCall, process: LearnerProcess | EngineProcess) -> Any:
        """Runs a method of a transport's sending or receiving side in this process, and returns its result."""
        method = getattr(self.by_name[call.transport_name], call.method)
        return method(process, *call.arguments, **call.keywords)

    async def fetch(self, delivery: Delivery) -> NamedTensors | None:
        """Returns the weights that `delivery` announces. This is called in an engine's Ray actor.

        Returns None if the transport sends straight to the engine's processes. Each of those then calls `receive`.
        """
        return await self.by_name[delivery.transport_name].fetch(delivery)

    def receive(self, delivery: Delivery, process: EngineProcess) -> NamedTensors:
        """Returns the weights that `delivery` announces, in one process of an engine. The iterator may block."""
        return self.by_name[delivery.transport_name].receive(process, delivery)

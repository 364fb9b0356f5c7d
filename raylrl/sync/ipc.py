"""The transport for engines that are on their learner's GPUs, where NCCL refuses to connect the two.

Each of the learner's workers hands the weights to the engine processes on its own GPU, through a buffer that they all
have mapped: by CUDA IPC, or on CPUs through a file. `raylrl.sync.shared_buffer` holds that exchange.
Tensors travel in *buckets*: several tensors laid end to end in one flat tensor.

The driver has its own `IpcTransport`, and so has each process of the learner and of the engines. The driver's
methods use a `SyncLink` to run the sending side's methods in the learner, and the receiving side's in the engines.
torch is imported only inside methods, because processes that do without torch import this file too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from raylrl.config.models import ModelSettings
from raylrl.sync.layout import WeightLayout
from raylrl.sync.messages import Delivery
from raylrl.sync.transport import (
    EngineProcess,
    LearnerProcess,
    LinkSpeeds,
    NamedTensors,
    Transport,
    should_send_device_to_device,
)

if TYPE_CHECKING:
    from raylrl.cluster.replica import Replica, SharedGpu
    from raylrl.sync.link import SyncLink
    from raylrl.sync.shared_buffer import BufferReceiver


class IpcTransport(Transport):
    name = "ipc"
    # To make room for the engines' weights, a colocated learner moves everything but its own weights off the GPUs.
    # Other transports need the whole learner, so they have to send before this one.
    sends_last = True

    def __init__(self) -> None:
        self._receiver: BufferReceiver | None = None  # An engine's process makes a new one for each sync.

    @classmethod
    def can_reach_engine(cls, model: ModelSettings, *, is_on_learner_gpu: bool) -> bool:
        # Weights go from device to device unless they are a LoRA adapter, or only one of the two sides is on GPUs.
        return is_on_learner_gpu and should_send_device_to_device(model)

    @classmethod
    def estimate_transfer_s(cls, size_bytes: float, speeds: LinkSpeeds, *, crosses_nodes: bool) -> float:
        """Returns 0 seconds, as the weights never leave the GPU. The time to load them is estimated separately."""
        return 0.0

    # The driver's side

    def describe(self) -> str:
        return "by IPC"

    async def send(self, link: SyncLink, engines: list[Replica], version: int, layout: WeightLayout) -> None:
        await link.put_learner_and_engine_weights_on_gpus()
        sockets_by_engine = await link.run_in_engines(engines, self.listen)  # There is one path for each process.
        sockets_by_gpu: dict[SharedGpu, list[str]] = {}
        for engine, sockets in zip(engines, sockets_by_engine, strict=True):
            for gpu, socket in zip(link.shared_gpus_by_engine[engine], sockets, strict=True):
                sockets_by_gpu.setdefault(gpu, []).append(socket)
        sending = link.run_in_learner(self.hand_over, layout, sockets_by_gpu)
        # Each engine's `receive` is given the `Delivery`, which names this transport and says what the buckets hold.
        await link.load_while_sending(sending, engines, version, Delivery(self.name, layout))

    # The sending side

    def hand_over(
        self, worker: LearnerProcess, layout: WeightLayout, sockets_by_gpu: dict[SharedGpu, list[str]]
    ) -> None:
        """Sends the weights to the engine processes on this worker's GPU.

        A worker that has no engine on its GPU only helps the other workers to gather the weights from their shards.
        """
        from raylrl.sync.shared_buffer import send_through_buffer

        sockets = sockets_by_gpu.get(worker.shared_gpu, []) if worker.shared_gpu else []
        with worker.buckets(layout, this_worker_sends=bool(sockets)) as buckets:
            if sockets:
                send_through_buffer(sockets, layout, buckets, worker.device)

    # The receiving side

    def listen(self, process: EngineProcess) -> str:
        """Opens a Unix socket for this sync, at which the learner's worker will connect, and returns its path."""
        from raylrl.sync.shared_buffer import BufferReceiver

        self._receiver = BufferReceiver(process.device)
        return self._receiver.socket_path

    def receive(self, process: EngineProcess, delivery: Delivery) -> NamedTensors:
        assert self._receiver is not None, "the engine is not listening"
        return self._receiver.receive(delivery.layout)

"""The transport that broadcasts weights from the learner's rank 0 to every engine process at once.

Its members form a process group of their own, a `Channel`, which uses NCCL on GPUs and gloo on CPUs. The group lasts
from one sync to the next, and is built anew when an engine joins or leaves. Tensors travel in *buckets*: several
tensors laid end to end in one flat tensor. A `WeightLayout` lists the names and shapes of the tensors in each bucket.

The driver has its own instance of this class, and so has each process of the learner and of the engines. The driver's
methods use a `SyncLink` to run the sending side's methods in the learner, and the receiving side's in the engines.
torch is imported only inside methods, because processes that do without torch import this file too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from raylrl.config.models import ModelSettings
from raylrl.errors import ChannelBroken, first_line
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
    from raylrl.cluster.replica import Replica
    from raylrl.sync.channel import Address, Channel, Rendezvous
    from raylrl.sync.link import SyncLink

NCCL_TCP_LINK_NAME = "NET/Socket"  # NCCL's log gives this name to a link over plain TCP.


class BroadcastTransport(Transport):
    name = "broadcast"
    uses_nccl = True

    def __init__(self) -> None:
        self.channel: Channel | None = None
        """This process's end of the group. Only the learner's rank 0 and the engines' processes have one."""
        self._rendezvous: Rendezvous | None = None  # The learner's rank 0 hosts it.
        self._backend = ""  # The driver learns it on connecting: for example "gloo", or "NCCL (NET/IB, P2P)".

    @classmethod
    def can_reach_engine(cls, model: ModelSettings, *, is_on_learner_gpu: bool) -> bool:
        """Returns True only if each member of the group is sure to have its own GPU, as NCCL requires, or a CPU."""
        # Weights go from device to device unless they are a LoRA adapter, or only one of the two sides is on GPUs.
        if is_on_learner_gpu or not should_send_device_to_device(model):
            return False
        if model.gpus in (0, 1):  # The engines are on CPUs, or each process has a whole GPU.
            return True
        # Each engine has a fraction of a GPU, so Ray may put it on the same GPU as any other actor that has a fraction.
        # That is ruled out only if the learner's workers have whole GPUs and there is never a second engine.
        return model.learner.gpus == 1 and model.max_replicas == 1

    @classmethod
    def estimate_transfer_s(cls, size_bytes: float, speeds: LinkSpeeds, *, crosses_nodes: bool) -> float:
        return speeds.broadcast_s(size_bytes, crosses_nodes=crosses_nodes)

    # The driver's side

    def describe(self) -> str:
        return f"by broadcast over {self._backend}"

    def speed_advice(self) -> str | None:
        if NCCL_TCP_LINK_NAME in self._backend:
            return "NCCL uses plain TCP between nodes. If they have InfiniBand or EFA, see cluster/README.md"
        return None

    async def connect(self, link: SyncLink, engines: list[Replica]) -> None:
        """Builds the group. The learner's rank 0 is its rank 0, and the engines' processes follow in order."""
        timeout_s = link.timeout_s / 2  # The group must give up before the driver would give up on the learner.
        processes_per_engine = link.model_settings.tensor_parallel
        group_size = 1 + len(engines) * processes_per_engine
        address = await link.run_in_learner(self.host_channel, timeout_s)

        learner_joins = link.run_in_learner(self.join_as_sender, group_size, timeout_s)
        engine_joins = {}
        for index, engine in enumerate(engines):
            first_rank = 1 + index * processes_per_engine
            engine_joins[engine] = link.run_in_engine(
                engine, self.join_as_receiver, address, first_rank, group_size, timeout_s
            )
        # If the joining breaks off, engines may be left waiting for the learner. The flag then stays set, so that those
        # engines are stopped along with the learner.
        link.is_transferring = True
        self._backend = await link.wait_for_learner_and_engines(learner_joins, engine_joins)  # The learner's answer.
        link.is_transferring = False

    async def send(self, link: SyncLink, engines: list[Replica], version: int, layout: WeightLayout) -> None:
        sending = link.run_in_learner(self.broadcast, layout)
        await link.load_while_sending(sending, engines, version, Delivery(self.name, layout))

    # The sending side

    def host_channel(self, worker: LearnerProcess, timeout_s: float) -> Address | None:
        """On rank 0, opens the place at which the group's members meet, and returns its address."""
        import ray

        from raylrl.sync.channel import Rendezvous

        if worker.rank != 0:
            return None
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address(), timeout_s)
        return self._rendezvous.address

    def join_as_sender(self, worker: LearnerProcess, group_size: int, timeout_s: float) -> str | None:
        """On rank 0, waits until every engine has joined the group, and returns the name of the group's backend."""
        from raylrl.sync.channel import SENDER_RANK, Channel

        self._close_channel()
        if self._rendezvous is None:  # This worker is not rank 0.
            return None
        try:
            self.channel = Channel(self._rendezvous.address, SENDER_RANK, group_size, worker.device, timeout_s)
        except RuntimeError as error:
            raise ChannelBroken(f"not every engine joined its broadcast: {first_line(error)}") from None
        return self.channel.backend

    def broadcast(self, worker: LearnerProcess, layout: WeightLayout) -> None:
        """Sends every bucket from rank 0. The other ranks only help to gather the buckets."""
        with worker.buckets(layout, this_worker_sends=worker.rank == 0) as buckets:
            if self.channel is None:  # This is not rank 0. Leaving the block does this worker's part of the gathering.
                return
            try:
                self.channel.send(buckets)
            except ChannelBroken:
                self._close_channel()
                raise

    # The receiving side

    def join_as_receiver(
        self, process: EngineProcess, address: Address, first_rank: int, group_size: int, timeout_s: float
    ) -> None:
        """Joins the group, and waits for its other members. The engine's processes count up from `first_rank`."""
        from raylrl.sync.channel import Channel

        self._close_channel()
        # A group hangs if its members have different NCCL settings, and the learner has the default ones.
        with process.default_nccl_settings():
            self.channel = Channel(address, first_rank + process.rank, group_size, process.device, timeout_s)

    def receive(self, process: EngineProcess, delivery: Delivery) -> NamedTensors:
        assert self.channel is not None, "the engine has joined no broadcast"
        return self.channel.receive(delivery.layout)

    def _close_channel(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.channel = None

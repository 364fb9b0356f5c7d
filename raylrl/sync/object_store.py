"""The transport that sends weights through Ray's object store, which reaches any engine.

It is the slowest for a whole model, as the weights pass through host memory. It carries LoRA adapters, which are small,
and serves the engines that no other transport can reach. `raylrl.sync.transport` explains the three sides of a
transport, and why torch is imported only inside methods.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from raylrl.config.models import ModelSettings
from raylrl.sync.layout import WeightLayout
from raylrl.sync.messages import Delivery
from raylrl.sync.transport import LearnerProcess, LinkSpeeds, NamedTensors, Transport

if TYPE_CHECKING:
    from raylrl.cluster.replica import Replica
    from raylrl.sync.link import SyncLink

STORED_BYTES_PER_S = 1e9  # The plan's figure for the way through the host, the object store and a file.


class ObjectStoreTransport(Transport):
    name = "object store"

    @classmethod
    def can_serve(cls, model: ModelSettings, *, is_on_learner_gpu: bool) -> bool:
        return True

    @classmethod
    def transfer_s(cls, size_bytes: float, speeds: LinkSpeeds, *, leaves_node: bool) -> float:
        return speeds.delay_s(size_bytes / STORED_BYTES_PER_S)

    # The driver's side

    def describe(self) -> str:
        return "through Ray's object store"

    async def send(self, link: SyncLink, engines: list[Replica], version: int, layout: WeightLayout) -> Delivery:
        """Has the learner store the buckets. Ray frees them once no process holds the returned delivery."""
        bucket_refs = await link.ask_learner(self.put, layout)
        return Delivery(self.name, layout, ticket=bucket_refs)

    # The sending side

    def put(self, worker: LearnerProcess, layout: WeightLayout) -> list[Any]:
        """On rank 0, stores each bucket and returns the references. The other ranks only help to gather."""
        import ray
        import torch

        buckets = worker.gather_buckets(layout, are_wanted=worker.rank == 0)
        # A bucket is stored as its bytes, since numpy has no bf16.
        return [ray.put(bucket.cpu().view(torch.uint8).numpy()) for bucket in buckets]

    # The receiving side

    async def fetch(self, delivery: Delivery) -> NamedTensors:
        """Returns the stored weights. Only the actor can fetch them, as vLLM's processes are not Ray workers."""
        import torch

        from raylrl.sync.tensors import unflatten

        stored_arrays = await asyncio.gather(*delivery.ticket)
        # Ray's arrays are read-only, so each is copied, but only when its bucket is reached.
        buckets = (torch.tensor(array) for array in stored_arrays)
        return unflatten(delivery.layout, buckets)

"""The transport that sends weights through Ray's object store, which reaches any engine.

It is the slowest for a whole model, as the weights pass through host memory. It carries LoRA adapters, which are small,
and serves the engines that no other transport can reach. Tensors travel in *buckets*: several tensors laid end to end
in one flat tensor. A `WeightLayout` lists the names and shapes of the tensors in each bucket.

The driver has its own instance of this class, and so has each process of the learner and of the engines. The driver
uses a `SyncLink` to run `put` in the learner, and then gives each engine a `Delivery`, which says where the weights
are. torch is imported only inside methods, because processes that do without torch import this file too.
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

STORED_BYTES_PER_S = 1e9  # The assumed speed through host memory, the object store and a file, for estimates.


class ObjectStoreTransport(Transport):
    name = "object store"

    @classmethod
    def can_reach_engine(cls, model: ModelSettings, *, is_on_learner_gpu: bool) -> bool:
        return True

    @classmethod
    def estimate_transfer_s(cls, size_bytes: float, speeds: LinkSpeeds, *, crosses_nodes: bool) -> float:
        usual_s = size_bytes / STORED_BYTES_PER_S
        return speeds.delay_s(usual_s)  # This scales the time for an optimistic or a pessimistic estimate.

    # The driver's side

    def describe(self) -> str:
        return "through Ray's object store"

    async def send(self, link: SyncLink, engines: list[Replica], version: int, layout: WeightLayout) -> Delivery:
        """Has the learner store the buckets. Ray frees them once no process holds the returned delivery."""
        bucket_refs = await link.run_in_learner(self.put, layout)
        return Delivery(self.name, layout, weights_handle=bucket_refs)

    # The sending side

    def put(self, worker: LearnerProcess, layout: WeightLayout) -> list[Any]:
        """On rank 0, stores each bucket and returns the references. The other ranks gather, but store nothing."""
        import ray
        import torch

        buckets = worker.gather_buckets(layout, this_worker_sends=worker.rank == 0)
        # A bucket is stored as its bytes, since numpy has no bf16.
        return [ray.put(bucket.cpu().view(torch.uint8).numpy()) for bucket in buckets]

    # The receiving side

    async def fetch(self, delivery: Delivery) -> NamedTensors:
        """Returns the stored weights. This runs in the engine's Ray actor, as vLLM's own processes cannot use Ray."""
        import torch

        from raylrl.sync.tensors import unpack_buckets

        bucket_refs = delivery.weights_handle
        stored_arrays = await asyncio.gather(*bucket_refs)
        # Ray's arrays are read-only, so each is copied, but only when its bucket is reached.
        buckets = (torch.tensor(array) for array in stored_arrays)
        return unpack_buckets(delivery.layout, buckets)

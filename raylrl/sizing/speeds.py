"""The nominal speeds of each kind of GPU, and the share of them that a step is assumed to reach.

None of these numbers has been measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.nodes import Node


@dataclass(frozen=True)
class GpuKind:
    """The nominal peak speeds of one model of GPU. A link's speed is that of one direction."""

    name: str
    """The name of Ray's accelerator type, with the size after a hyphen if the GPU comes in several sizes."""
    memory_gb: float
    """The size of the GPU's memory."""
    flops_per_s: float
    """The speed of dense bf16 products."""
    memory_bytes_per_s: float
    """The bandwidth of the GPU's own memory."""
    link_bytes_per_s: float
    """The bandwidth to another GPU of the same node, over NVLink or PCIe."""
    network_bytes_per_s: float
    """One GPU's share of the network that such nodes usually have."""


# The order matters: a GPU of which only the memory is known is taken for the first kind that is nearest in size.
# The columns are the name, GB, FLOP/s, and the bytes a second of the memory, of the link and of the network.
GPU_KINDS = (
    GpuKind("T4", 16, 65e12, 0.32e12, 16e9, 1.5e9),
    GpuKind("A10G", 24, 70e12, 0.6e12, 32e9, 1.5e9),
    GpuKind("L4", 24, 121e12, 0.3e12, 32e9, 1.5e9),
    GpuKind("A100-40G", 40, 312e12, 1.555e12, 300e9, 25e9),
    GpuKind("L40S", 48, 362e12, 0.864e12, 32e9, 1.5e9),
    GpuKind("H100", 80, 989e12, 3.35e12, 450e9, 50e9),
    GpuKind("A100-80G", 80, 312e12, 2.039e12, 300e9, 25e9),
    GpuKind("H200", 141, 989e12, 4.8e12, 450e9, 50e9),
    GpuKind("B200", 180, 2250e12, 8e12, 900e9, 50e9),
)
HOST_LINK_BYTES_PER_S = 20e9  # This is about what PCIe 4 carries between a GPU and its host's memory.
RING_PASSES_PER_ALL_REDUCE = 2  # An all-reduce goes around the ring of GPUs once to sum, and once more to share.


def identify_gpu_kind(gpu_gb: float, accelerator: str | None, nodes: Sequence[Node]) -> GpuKind:
    """Returns the kind of GPU that a learner or an engine will run on.

    That is the kind that the `accelerator` setting names, or else the kind that Ray reports for `nodes`. If several
    kinds or none have that name, the kind whose memory is nearest to `gpu_gb` is taken.
    """
    accelerator_names = set()
    if accelerator:
        accelerator_names.add(accelerator)
    else:
        for node in nodes:
            for resource in node.resources:
                accelerator_names.add(resource.removeprefix("accelerator_type:"))

    named_kinds = []
    for kind in GPU_KINDS:
        name_without_size, _, _ = kind.name.partition("-")  # Ray mostly calls both sizes of an A100 just "A100".
        if kind.name in accelerator_names or name_without_size in accelerator_names:
            named_kinds.append(kind)

    def size_mismatch(kind: GpuKind) -> float:
        return abs(math.log(kind.memory_gb / gpu_gb))  # Half the size is as far off as twice the size.

    return min(named_kinds or GPU_KINDS, key=size_mismatch)


@dataclass(frozen=True)
class Pace:
    """How well a step uses the hardware."""

    arithmetic: float
    """The share of the GPU's peak FLOP/s that is reached."""
    memory: float
    """The share of its memory's bandwidth that is reached."""
    links: float
    """The share of a link's or the network's bandwidth that is reached."""
    traffic_overlap: float
    """How far a learner's communication between GPUs overlaps its arithmetic, from 0 (not at all) to 1 (fully)."""
    delays: float
    """A factor on all other times, which are fixed latencies and the host's work."""


# The usual pace gives a step's most likely time, and the other two give the range around it. These are round
# numbers, which docs/memory.md compares with published step times.
FAST_PACE = Pace(arithmetic=0.6, memory=0.85, links=0.8, traffic_overlap=1.0, delays=0.6)
USUAL_PACE = Pace(arithmetic=0.4, memory=0.6, links=0.5, traffic_overlap=0.5, delays=1.0)
SLOW_PACE = Pace(arithmetic=0.2, memory=0.35, links=0.25, traffic_overlap=0.0, delays=2.0)


@dataclass(frozen=True)
class Speeds:
    """Turns an amount of work into the seconds that one GPU takes for it."""

    gpu_kind: GpuKind
    gpus_per_node: int
    pace: Pace = USUAL_PACE

    def arithmetic_s(self, flops: float) -> float:
        """Returns the time to compute `flops`."""
        return flops / (self.gpu_kind.flops_per_s * self.pace.arithmetic)

    def memory_access_s(self, size: float) -> float:
        """Returns the time to read or write `size` bytes of the GPU's own memory."""
        return size / (self.gpu_kind.memory_bytes_per_s * self.pace.memory)

    def ring_pass_s(self, size: float, gpus: int) -> float:
        """Returns the time to pass `size` bytes once around a ring of `gpus`, as an all-gather does."""
        bytes_per_s = self.gpu_kind.link_bytes_per_s
        if gpus > self.gpus_per_node:  # Between nodes, NCCL uses the network adapters of all of a node's GPUs.
            node_network_bytes_per_s = self.gpus_per_node * self.gpu_kind.network_bytes_per_s
            bytes_per_s = min(bytes_per_s, node_network_bytes_per_s)
        received_bytes = size * (gpus - 1) / gpus  # Each GPU has its own part already.
        return received_bytes / (bytes_per_s * self.pace.links)

    def broadcast_s(self, size: float, *, crosses_nodes: bool) -> float:
        """Returns the time to send `size` bytes to any number of other GPUs, which pass the bytes on."""
        bytes_per_s = self.gpu_kind.network_bytes_per_s if crosses_nodes else self.gpu_kind.link_bytes_per_s
        return size / (bytes_per_s * self.pace.links)

    def host_copy_s(self, size: float) -> float:
        """Returns the time to copy `size` bytes between the GPU and its host's memory."""
        return self.delay_s(size / HOST_LINK_BYTES_PER_S)

    def delay_s(self, usual_s: float) -> float:
        """Returns the time of a latency, or of work on the host, that takes `usual_s` at the usual pace."""
        return usual_s * self.pace.delays

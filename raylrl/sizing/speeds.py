"""How fast each kind of GPU is, and how much of that a step is taken to reach. None of it has been measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.nodes import Node


@dataclass(frozen=True)
class GpuKind:
    """A card's nominal peaks. A link's speed is that of one direction."""

    name: str
    """As Ray's accelerator type."""
    gb: float
    flops_per_s: float
    """In dense bf16 products."""
    memory_bytes_per_s: float
    link_bytes_per_s: float
    """To another GPU of its node, over NVLink or PCIe."""
    network_bytes_per_s: float
    """Its share of the network that such nodes usually have."""


# Where only a card's memory is known, it is taken for the first of the kinds that are nearest in size.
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
HOST_LINK_BYTES_PER_S = 20e9  # Between a GPU and its host's memory.


def gpu_kind(card_gb: float, accelerator: str | None, nodes: Sequence[Node]) -> GpuKind:
    """The kind that a role's `accelerator` or its nodes' accelerator type names, or else one of that size."""
    names = {accelerator}
    if not accelerator:
        for node in nodes:
            names |= {resource.removeprefix("accelerator_type:") for resource in node.resources}
    # Ray mostly calls both sizes of an A100 by that name alone.
    named = [kind for kind in GPU_KINDS if names & {kind.name, kind.name.partition("-")[0]}]
    return min(named or GPU_KINDS, key=lambda kind: abs(math.log(kind.gb / card_gb)))


@dataclass(frozen=True)
class Pace:
    """How well a step uses the hardware. The first three are shares of a GPU's peaks."""

    arithmetic: float
    memory: float
    links: float
    overlap: float
    """The share that is saved of what overlapping a learner's traffic with its arithmetic could save."""
    delays: float
    """A factor on all other times: fixed latencies, and the host's work."""


FAST = Pace(arithmetic=0.6, memory=0.85, links=0.8, overlap=1.0, delays=0.6)
USUAL = Pace(arithmetic=0.4, memory=0.6, links=0.5, overlap=0.5, delays=1.0)
SLOW = Pace(arithmetic=0.2, memory=0.35, links=0.25, overlap=0.0, delays=2.0)


@dataclass(frozen=True)
class Speeds:
    """The seconds that one of a role's GPUs takes for each kind of work."""

    kind: GpuKind
    gpus_per_node: int
    pace: Pace = USUAL

    def arithmetic_s(self, flops: float) -> float:
        return flops / (self.kind.flops_per_s * self.pace.arithmetic)

    def memory_s(self, size: float) -> float:
        """To read or write `size` bytes of its own memory."""
        return size / (self.kind.memory_bytes_per_s * self.pace.memory)

    def ring_s(self, size: float, gpus: int) -> float:
        """To pass `size` bytes once around a ring of `gpus`. Between nodes, NCCL uses every GPU's network card."""
        bytes_per_s = self.kind.link_bytes_per_s
        if gpus > self.gpus_per_node:
            bytes_per_s = min(bytes_per_s, self.gpus_per_node * self.kind.network_bytes_per_s)
        return size * (gpus - 1) / gpus / (bytes_per_s * self.pace.links)

    def broadcast_s(self, size: float, *, leaves_node: bool) -> float:
        """To send `size` bytes to any number of other GPUs, which pass them on."""
        bytes_per_s = self.kind.network_bytes_per_s if leaves_node else self.kind.link_bytes_per_s
        return size / (bytes_per_s * self.pace.links)

    def host_link_s(self, size: float) -> float:
        return self.delay_s(size / HOST_LINK_BYTES_PER_S)

    def delay_s(self, usual_s: float) -> float:
        return usual_s * self.pace.delays

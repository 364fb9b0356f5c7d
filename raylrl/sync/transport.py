"""The interface of a transport, which is one way to move weights from a policy's learner to its engines.

A transport is one class with three sides, and each process that takes part in a sync has its own instance of it:

    driver      tells the other two sides what to do, in methods that take a `SyncLink`
    sending     runs in every worker of the learner, in methods that take a `LearnerProcess`
    receiving   runs in every process of an engine, in methods that take an `EngineProcess`

The driver's side reaches the others through its link: `link.run_in_learner(self.put, layout)` runs `put` on the
instance in each of the learner's workers. So neither the learner nor an engine knows any particular transport.

To add a transport, subclass `Transport` in a file of its own, and list the class in `raylrl.sync.routes`. The
subclass's file must import torch only inside methods, because processes that do without torch import it too.

Tensors travel in *buckets*: several tensors laid end to end in one flat tensor. The *plan* is raylrl's estimate of the
memory and time that a run will need. A learner and engines that are colocated alternate on the same GPUs, and whichever
waits is *asleep*, with its tensors off the GPUs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from raylrl.config.models import ModelSettings
from raylrl.sync.layout import WeightLayout
from raylrl.sync.messages import Delivery

if TYPE_CHECKING:
    import torch

    from raylrl.cluster.replica import Replica, SharedGpu
    from raylrl.sync.link import SyncLink

NamedTensors = Iterator[tuple[str, "torch.Tensor"]]


class BucketSource(Protocol):
    def __call__(self, layout: WeightLayout, *, this_worker_sends: bool) -> Iterator[torch.Tensor]: ...


@dataclass(frozen=True)
class LearnerProcess:
    """One of the learner's workers, as a transport's sending side sees it."""

    rank: int
    device: torch.device
    shared_gpu: SharedGpu | None
    """The node and the id of the worker's GPU. An engine's process with an equal value is on the same GPU."""
    gather_buckets: BucketSource
    """Yields each bucket of a layout as one flat tensor, or yields nothing unless `this_worker_sends`."""

    @contextmanager
    def buckets(self, layout: WeightLayout, *, this_worker_sends: bool) -> Iterator[Iterator[torch.Tensor]]:
        """Gives the buckets one at a time, and on the way out gathers any that the caller has not taken.

        The workers gather each bucket together, so a worker that stopped early would leave the others waiting. For the
        same reason, every worker must enter this block, even one that sends nothing.
        """
        buckets = self.gather_buckets(layout, this_worker_sends=this_worker_sends)
        try:
            yield buckets
        finally:
            deque(buckets, maxlen=0)  # This runs the iterator to its end, and keeps no bucket.


@dataclass(frozen=True)
class EngineProcess:
    """One process of an engine, as a transport's receiving side sees it. A tensor-parallel engine has several."""

    rank: int
    """The process's place within its engine, from 0."""
    device: torch.device
    default_nccl_settings: Callable[[], AbstractContextManager[None]] = nullcontext
    """Gives a block within which any NCCL settings that the engine has changed for its own use are undone."""


class LinkSpeeds(Protocol):
    """What the plan knows of the hardware's speed. `raylrl.sizing.speeds.Speeds` implements it."""

    def broadcast_s(self, size: float, *, crosses_nodes: bool) -> float:
        """Returns the seconds that it takes to send `size` bytes from one GPU to any number of others."""

    def delay_s(self, usual_s: float) -> float:
        """Returns the usual duration `usual_s`, scaled for the case that is being estimated: fast, usual or slow."""


class Transport(ABC):
    """One way to move weights. A subclass adds whatever sending and receiving methods its driver's side calls."""

    name: ClassVar[str]
    uses_nccl: ClassVar[bool] = False
    """Whether engines on GPUs join an NCCL group with the learner."""
    sends_last: ClassVar[bool] = False
    """Whether `send` may leave the learner partly asleep, so that every other transport must have sent before it."""

    # Choosing and planning

    @classmethod
    @abstractmethod
    def can_reach_engine(cls, model: ModelSettings, *, is_on_learner_gpu: bool) -> bool:
        """Returns whether this transport can reach an engine of `model`, on or off the GPUs of its learner."""

    @classmethod
    @abstractmethod
    def estimate_transfer_s(cls, size_bytes: float, speeds: LinkSpeeds, *, crosses_nodes: bool) -> float:
        """Returns the seconds that the plan counts for moving the weights, without gathering or loading them."""

    # The driver's side

    @abstractmethod
    def describe(self) -> str:
        """Returns the words that complete "The weights went to 2 engines ...", such as "by IPC"."""

    def speed_advice(self) -> str | None:
        """Returns what the user could do to make this transport faster, if there is anything."""
        return None

    async def connect(self, link: SyncLink, engines: list[Replica]) -> None:  # noqa: B027
        """Sets up whatever lasts from one sync to the next. It is called again whenever an engine joins or leaves."""

    @abstractmethod
    async def send(self, link: SyncLink, engines: list[Replica], version: int, layout: WeightLayout) -> Delivery | None:
        """Sends the learner's weights, while the learner is awake.

        A transport that streams has `engines` load the weights at once, with `link.load_while_sending`, and returns
        None. One that leaves the weights somewhere returns a `Delivery`, which each engine gets once it is awake.
        """

    # The receiving side. A subclass implements either `fetch` or `receive`.

    async def fetch(self, delivery: Delivery) -> NamedTensors | None:
        """Returns the weights in the engine's Ray actor, or None if each process must `receive` them itself."""
        return None

    def receive(self, process: EngineProcess, delivery: Delivery) -> NamedTensors:
        """Returns the weights in one of the engine's processes. Reading from the iterator may block."""
        raise NotImplementedError


def should_send_device_to_device(model: ModelSettings) -> bool:
    """Returns whether the weights of `model` should go straight from the learner's device to an engine's.

    That needs both on GPUs or both on CPUs, as no backend joins a GPU to a CPU. A LoRA adapter is too small to gain.
    """
    if model.lora.rank:
        return False
    return bool(model.gpus) == bool(model.learner.gpus)

"""The process group over which weights are broadcast from the learner's rank 0 to every engine process.

It uses NCCL on GPUs and gloo on CPUs. The group stands alone, so the default groups of DeepSpeed and vLLM are left as
they are. `raylrl.sync.broadcast` decides when to build a group, and who its members are. Weights travel in *buckets*:
several tensors laid end to end in one flat tensor.
"""

import os
import re
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.errors import ChannelBroken, first_line
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import unpack_buckets

Address = tuple[str, int]
"""A host and a port."""

# Ray Train sets up torch's watchdog to end the process on any NCCL error. With these environment variables, the thread
# that waits for the call gets an exception instead.
RAISE_ON_NCCL_FAILURE = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
# Finds "NET/IB" in a line of NCCL's log such as "Channel 01/0 : 0[0] -> 2[0] [send] via NET/IB/0".
LINK_IN_NCCL_LOG = re.compile(r" via (NET/[A-Za-z ]*[A-Za-z]|P2P|SHM)")
ANY_FREE_PORT = 0
SENDER_RANK = 0


class Rendezvous:
    """The key-value store at which a channel's members find each other. It must outlive the channel."""

    def __init__(self, host: str, timeout_s: float) -> None:
        # The socket is made here, because a socket that the store made itself would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, ANY_FREE_PORT), family=family)
        bound_host, port = listener.getsockname()[:2]
        self.address: Address = (bound_host, port)
        self._store = dist.TCPStore(
            host,
            port,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=timeout_s),
            master_listen_fd=listener.detach(),
        )


class Channel:
    """One member's end of the group. Rank 0 sends, and every other member receives."""

    def __init__(self, address: Address, rank: int, size: int, device: torch.device, timeout_s: float) -> None:
        """Blocks until all `size` members have come to the `Rendezvous` at `address`."""
        self._device = device
        self._timeout = timedelta(seconds=timeout_s)
        host, port = address
        store = dist.PrefixStore("weights", dist.TCPStore(host, port, timeout=self._timeout))
        # NCCL would wait without end for a member that never comes, whereas the store gives up in time.
        store.set(f"here-{rank}", "")
        store.wait([f"here-{member}" for member in range(size)])

        earlier_log = read_nccl_log()  # The log also tells of other groups, such as the learner's own.
        self._group: Any
        if device.type == "cuda":
            self._group = connected_nccl_group(store, rank, size, device, self._timeout)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, self._timeout)
        self.broadcast(torch.zeros(1, device=device))  # NCCL makes its links only when they are first used.
        self.backend = _describe_backend(device, nccl_log=read_nccl_log()[len(earlier_log) :])
        """For example "gloo", or "NCCL (NET/IB, P2P)"."""

    def close(self) -> None:
        """Leaves the group without waiting for the other members, which may be dead."""
        if self._device.type == "cuda":
            self._group.abort()
        self._group = None

    def send(self, buckets: Iterable[Tensor]) -> None:
        """Broadcasts each flat bucket, and waits until it has arrived before it takes the next from `buckets`.

        The wait is needed because taking a bucket gathers it from the learner's ranks. On a GPU, a gather that is
        queued behind a broken broadcast would hang.
        """
        for bucket in buckets:
            try:
                self.broadcast(bucket)
            except RuntimeError as error:
                raise ChannelBroken(f"its broadcast broke off: {first_line(error)}") from None

    def receive(self, layout: WeightLayout) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor with its name. A bucket is received only when its first tensor is asked for."""
        dtype = getattr(torch, layout.dtype)
        buckets = (self._receive_bucket(element_count, dtype) for element_count in layout.elements_per_bucket)
        return unpack_buckets(layout, buckets)

    def broadcast(self, bucket: Tensor) -> None:
        """Copies the sender's `bucket` into that of every other member, and waits until that is done."""
        options = dist.BroadcastOptions()
        options.rootRank = SENDER_RANK
        self._group.broadcast([bucket], options).wait(self._timeout)

    def _receive_bucket(self, element_count: int, dtype: torch.dtype) -> Tensor:
        # Each bucket gets a new buffer, because vLLM may still hold tensors of the last bucket. It fuses some tensors,
        # such as a layer's q, k and v projections, and keeps each until the others have arrived.
        bucket = torch.empty(element_count, dtype=dtype, device=self._device)
        self.broadcast(bucket)
        return bucket


def connected_nccl_group(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """Returns an NCCL group that is already connected, and whose failures raise instead of ending the process."""
    # The device must be numbered, as "cuda:0" is and "cuda" is not.
    assert device.index is not None, "torch would connect a second time, for the device that the tensors name"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with patch.dict(os.environ, RAISE_ON_NCCL_FAILURE):  # Only a group that is made in this block reads these.
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return group


def write_nccl_log_to(folder: Path) -> None:
    """Has NCCL write its log to a file in `folder`, as only the log says which kinds of link NCCL uses.

    Call this before the process first uses NCCL. It does nothing if the user has set up NCCL's log themselves.
    """
    has_own_file = "NCCL_DEBUG_FILE" in os.environ
    has_own_level = os.environ.get("NCCL_DEBUG", "").upper() not in ("", "VERSION")  # VERSION logs only one line.
    if not has_own_file and not has_own_level:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(folder / f"nccl-{os.getpid()}.log"))


def read_nccl_log() -> str:
    """Returns what NCCL has logged in this process, or "" if it logs to no file."""
    log_file = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return log_file.read_text(errors="replace") if log_file.is_file() else ""


def links_in(log: str) -> list[str]:
    """Returns the kinds of link that NCCL's log names, such as P2P, NET/IB or NET/Socket."""
    return sorted(set(LINK_IN_NCCL_LOG.findall(log)))


def _describe_backend(device: torch.device, nccl_log: str) -> str:
    if device.type == "cpu":
        return "gloo"
    links = links_in(nccl_log)
    return f"NCCL ({', '.join(links)})" if links else "NCCL"

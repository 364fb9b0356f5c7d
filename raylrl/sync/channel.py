"""A broadcast from the learner's rank 0 to every engine process: NCCL on GPUs, gloo on CPUs.

The process group stands alone, so the default groups of DeepSpeed and vLLM are left as they are.
"""

import os
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.errors import ChannelBroken, first_line
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import unflatten

# Ray Train has torch's watchdog end the process on any NCCL error. With these, the waiting thread gets an exception.
FAILURES_RAISE = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
LINK = re.compile(r" via (NET/[A-Za-z ]*[A-Za-z]|P2P|SHM)")


def connected_nccl_group(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    assert device.index is not None, "torch would connect a second time, for the device that the tensors name"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with patch.dict(os.environ, FAILURES_RAISE):  # Each group reads them as it is made, so no other is affected.
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return group


def keep_nccl_log(folder: Path) -> None:
    """Call it before this process first uses NCCL, which names its links only in its log. A user's own log is kept."""
    if "NCCL_DEBUG_FILE" not in os.environ and os.environ.get("NCCL_DEBUG", "").upper() in ("", "VERSION"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(folder / f"nccl-{os.getpid()}.log"))


def read_nccl_log() -> str:
    file = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return file.read_text(errors="replace") if file.is_file() else ""


def links_in(log: str) -> list[str]:
    """The kinds of link that NCCL's log tells of, such as P2P, NET/IB or NET/Socket."""
    return sorted(set(LINK.findall(log)))


class Rendezvous:
    """Where a channel's members find each other. It must outlive the channel."""

    def __init__(self, host: str, timeout_s: float) -> None:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._store = dist.TCPStore(
            host,
            self.address[1],
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=timeout_s),
            master_listen_fd=listener.detach(),
        )


class Channel:
    """Blocks until all `size` members have joined. Rank 0 sends."""

    def __init__(self, address: Sequence[Any], rank: int, size: int, device: torch.device, timeout_s: float) -> None:
        timeout = timedelta(seconds=timeout_s)
        store = dist.PrefixStore("weights", dist.TCPStore(address[0], address[1], timeout=timeout))
        self._device, self._timeout = device, timeout
        # NCCL would wait without end for a member that never comes, and the store gives up in time.
        store.set(f"here-{rank}", "")
        store.wait([f"here-{it}" for it in range(size)])
        self._group: Any
        earlier = read_nccl_log()  # It tells of the learner's own group too.
        if device.type == "cuda":
            self._group = connected_nccl_group(store, rank, size, device, timeout)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.broadcast(torch.zeros(1, device=device))  # NCCL makes its links only when they are first used.
        links = ", ".join(links_in(read_nccl_log()[len(earlier) :]))
        self.transport = "gloo" if device.type == "cpu" else f"NCCL ({links})" if links else "NCCL"

    def close(self) -> None:
        """Closing does not wait for the other members, which may be dead."""
        if self._device.type == "cuda":
            self._group.abort()
        self._group = None

    def send(self, flats: Iterable[Tensor]) -> None:
        """Each bucket arrives before the next is made: on a GPU, a gather would hang behind a broken broadcast."""
        for flat in flats:
            try:
                self.broadcast(flat)
            except RuntimeError as error:
                raise ChannelBroken(f"its broadcast broke off: {first_line(error)}") from None

    def broadcast(self, flat: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([flat], options).wait(self._timeout)

    def _received(self, elements: int, dtype: torch.dtype) -> Tensor:
        # A new buffer for each bucket: vLLM keeps a tensor until the rest of its fused layer arrives.
        flat = torch.empty(elements, dtype=dtype, device=self._device)
        self.broadcast(flat)
        return flat

    def receive(self, layout: WeightLayout) -> Iterator[tuple[str, Tensor]]:
        return unflatten(layout, (self._received(it, getattr(torch, layout.dtype)) for it in layout.elements))

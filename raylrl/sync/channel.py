"""A broadcast from the learner's rank 0 to every engine process: NCCL on GPUs, gloo on CPUs.

The process group stands alone, so the default groups of DeepSpeed and vLLM are left as they are.
"""

import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.errors import ChannelBroken, first_line
from raylrl.sync import nccl
from raylrl.sync.buckets import unflatten
from raylrl.sync.manifest import Manifest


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
        earlier = nccl.read_log()  # It tells of the learner's own group too.
        if device.type == "cuda":
            self._group = nccl.connected_group(store, rank, size, device, timeout)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.broadcast(torch.zeros(1, device=device))  # NCCL makes its links only when they are first used.
        links = ", ".join(nccl.links_in(nccl.read_log()[len(earlier) :]))
        self.transport = "gloo" if device.type == "cpu" else f"NCCL ({links})" if links else "NCCL"

    def close(self) -> None:
        """It waits for no other member."""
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

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        sizes = (sum(math.prod(shape) for _, shape in bucket) for bucket in manifest.buckets)
        return unflatten(manifest, (self._received(it, getattr(torch, manifest.dtype)) for it in sizes))

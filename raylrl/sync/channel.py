"""A broadcast from the learner's rank 0 to every engine process: NCCL on GPUs, gloo on CPUs.

The process group stands alone, so the default groups of DeepSpeed and vLLM are left as they are.
"""

import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.errors import ChannelBroken, first_line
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
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * timeout  # Its watchdog ends the process, so our own wait gives up first.
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def close(self) -> None:
        """It waits for no other member."""
        if self._device.type == "cuda":
            self._group.abort()
        self._group = None

    def send(self, flats: Iterable[Tensor]) -> None:
        """Each bucket travels while the next is being made, so two are alive at a time."""
        travelling = None
        for flat in chain(flats, [None]):
            try:
                if travelling is not None:
                    travelling.wait(self._timeout)
                travelling = None if flat is None else self.broadcast(flat)
            except RuntimeError as error:
                raise ChannelBroken(f"its broadcast broke off: {first_line(error)}") from None

    def broadcast(self, flat: Tensor) -> Any:
        """Begins one, to be waited for."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        return self._group.broadcast([flat], options)

    def _received(self, elements: int, dtype: torch.dtype) -> Tensor:
        # A new buffer for each bucket: vLLM keeps a tensor until the rest of its fused layer arrives.
        flat = torch.empty(elements, dtype=dtype, device=self._device)
        self.broadcast(flat).wait(self._timeout)
        return flat

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        sizes = (sum(math.prod(shape) for _, shape in bucket) for bucket in manifest.buckets)
        return unflatten(manifest, (self._received(it, getattr(torch, manifest.dtype)) for it in sizes))

"""Weights from a learner's worker to the engine process on the same card, through memory that both have mapped.

NCCL refuses two members on one GPU. So the worker fills one buffer, a bucket at a time, and the engine copies each
out: by CUDA IPC, or on a CPU through a mapped file. A Unix socket carries the buffer's handle and the signals.
"""

import tempfile
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from raylrl.errors import ChannelBroken
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import unflatten

DEVICE_ARGUMENT = 6  # Of `rebuild_cuda_tensor`. Each process numbers the GPUs that it sees in its own way.


class IpcReceiver:
    """For one sync. Its socket lies in a folder that only this user can open."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._folder = device, tempfile.TemporaryDirectory(prefix="raylrl-ipc-")
        self.address = str(Path(self._folder.name, "socket"))
        self._listener = Listener(self.address, "AF_UNIX")

    def receive(self, layout: WeightLayout) -> Iterator[tuple[str, Tensor]]:
        return unflatten(layout, self._buckets(layout))

    def _buckets(self, layout: WeightLayout) -> Iterator[Tensor]:
        with self._folder, self._listener, self._listener.accept() as sender:
            buffer = _mapped(sender.recv(), layout, self._device)
            for elements in layout.elements:
                sender.recv()
                flat = buffer[:elements].clone()  # vLLM keeps a tensor until the rest of its fused layer arrives.
                _finish_copies(self._device)
                sender.send("taken")
                yield flat


def send_by_ipc(address: str, layout: WeightLayout, flats: Iterable[Tensor], device: torch.device) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="raylrl-ipc-") as folder, Client(address, "AF_UNIX") as receiver:
            handle: Any
            if device.type == "cuda":
                buffer = torch.empty(max(layout.elements), dtype=getattr(torch, layout.dtype), device=device)
                handle = list(reduce_tensor(buffer)[1])
            else:
                buffer = _mapped(handle := str(Path(folder, "bucket")), layout, device)
            receiver.send(handle)
            for flat in flats:
                buffer[: len(flat)] = flat
                _finish_copies(device)
                receiver.send("filled")
                receiver.recv()
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise ChannelBroken(f"the engine on its GPU stopped taking weights: {error!r}") from None


def _mapped(handle: Any, layout: WeightLayout, device: torch.device) -> Tensor:
    if device.type == "cuda":
        handle[DEVICE_ARGUMENT] = device.index
        return rebuild_cuda_tensor(*handle)
    return torch.from_file(handle, shared=True, size=max(layout.elements), dtype=getattr(torch, layout.dtype))


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

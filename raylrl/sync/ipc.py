"""Weights from a learner's worker to the engine processes on the same card, through memory that all have mapped.

NCCL refuses two members on one GPU. So the worker fills one buffer, a bucket at a time, and each engine copies it
out: by CUDA IPC, or on a CPU through a mapped file. A Unix socket carries the buffer's handle and the signals.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from raylrl.errors import ChannelBroken
from raylrl.models.gpu_allocator import ordinary_segments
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

    def close(self) -> None:
        self._listener.close()
        self._folder.cleanup()

    def _buckets(self, layout: WeightLayout) -> Iterator[Tensor]:
        with closing(self), self._listener.accept() as sender:
            buffer = _mapped(sender.recv(), layout, self._device)
            for number, elements in enumerate(layout.elements, start=1):
                sender.recv()
                flat = buffer[:elements].clone()  # vLLM keeps a tensor until the rest of its fused layer arrives.
                _finish_copies(self._device)
                if number == len(layout.buckets):  # The sender can free the buffer only once nobody has it mapped.
                    del buffer
                sender.send("taken")
                yield flat


def send_by_ipc(addresses: Sequence[str], layout: WeightLayout, flats: Iterable[Tensor], device: torch.device) -> None:
    """Sends to the `IpcReceiver` at each address. Afterwards, the card has the buffer's memory back."""
    try:
        with tempfile.TemporaryDirectory(prefix="raylrl-ipc-") as folder, ExitStack() as connections:
            receivers = [connections.enter_context(Client(address, "AF_UNIX")) for address in addresses]
            _send(receivers, layout, flats, device, Path(folder, "bucket"))
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise ChannelBroken(f"the engine on its GPU stopped taking weights: {error!r}") from None
    if device.type == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def _send(
    receivers: list[Connection], layout: WeightLayout, flats: Iterable[Tensor], device: torch.device, file: Path
) -> None:
    """On a CPU, the buffer lies in `file`."""
    if device.type == "cuda":
        with ordinary_segments():
            buffer = torch.empty(max(layout.elements), dtype=getattr(torch, layout.dtype), device=device)
    else:
        buffer = _mapped(str(file), layout, device)
    for receiver in receivers:  # torch counts a buffer's users by its handles, so each gets one of its own.
        receiver.send(list(reduce_tensor(buffer)[1]) if buffer.is_cuda else str(file))
    for flat in flats:
        buffer[: len(flat)] = flat
        _finish_copies(device)
        for receiver in receivers:
            receiver.send("filled")
        for receiver in receivers:
            receiver.recv()


def _mapped(handle: Any, layout: WeightLayout, device: torch.device) -> Tensor:
    if device.type == "cuda":
        handle[DEVICE_ARGUMENT] = device.index
        return rebuild_cuda_tensor(*handle)
    return torch.from_file(handle, shared=True, size=max(layout.elements), dtype=getattr(torch, layout.dtype))


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""Passes weights from a learner's worker to the engine processes on its GPU, through memory that all have mapped.

The worker fills one buffer with a bucket of weights at a time, and each engine process copies the bucket out. On a GPU
the buffer is shared by CUDA IPC, and on a CPU it is a mapped file. A Unix socket carries only these messages:

    worker to engine   the buffer's handle, once
    worker to engine   "filled", for each bucket
    engine to worker   "taken", for each bucket

A *bucket* is several tensors laid end to end in one flat tensor. The `WeightLayout` lists each bucket's tensors.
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
from raylrl.models.gpu_allocator import non_expandable_segments
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import unpack_buckets

DEVICE_ARGUMENT_INDEX = 6  # The position of the GPU's index among the arguments of `rebuild_cuda_tensor`.


class BufferReceiver:
    """An engine process's end of one weight transfer. Its socket lies in a folder that only this user can open."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._folder = tempfile.TemporaryDirectory(prefix="raylrl-ipc-")
        self.socket_path = str(Path(self._folder.name, "socket"))
        self._listener = Listener(self.socket_path, "AF_UNIX")

    def receive(self, layout: WeightLayout) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor with its name, waiting for the sender as needed. The socket is closed at the end."""
        return unpack_buckets(layout, self._receive_buckets(layout))

    def close(self) -> None:
        self._listener.close()
        self._folder.cleanup()

    def _receive_buckets(self, layout: WeightLayout) -> Iterator[Tensor]:
        with closing(self), self._listener.accept() as sender:
            buffer = _map_buffer(sender.recv(), layout, self._device)
            last_index = len(layout.shapes_by_bucket) - 1
            for index, element_count in enumerate(layout.elements_per_bucket):
                sender.recv()  # "filled"
                # The bucket is copied, because vLLM may hold its tensors while the buffer is refilled. vLLM fuses some
                # tensors, such as a layer's q, k and v projections, and keeps each until the others have arrived.
                bucket = buffer[:element_count].clone()
                _wait_for_copies(self._device)
                if index == last_index:  # The sender can free the buffer only once nobody has it mapped.
                    del buffer
                sender.send("taken")
                yield bucket


def send_through_buffer(
    socket_paths: Sequence[str], layout: WeightLayout, buckets: Iterable[Tensor], device: torch.device
) -> None:
    """Sends `buckets` to the `BufferReceiver` at each socket. Afterwards, the GPU has the buffer's memory back."""
    try:
        with tempfile.TemporaryDirectory(prefix="raylrl-ipc-") as folder, ExitStack() as connections:
            receivers = [connections.enter_context(Client(path, "AF_UNIX")) for path in socket_paths]
            _send_buckets(receivers, layout, buckets, device, cpu_buffer_file=Path(folder, "bucket"))
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise ChannelBroken(f"the engine on its GPU stopped taking weights: {error!r}") from None
    if device.type == "cuda":
        torch.cuda.ipc_collect()  # torch keeps memory that was shared until this call finds it unused.
        torch.cuda.empty_cache()


def _send_buckets(
    receivers: list[Connection],
    layout: WeightLayout,
    buckets: Iterable[Tensor],
    device: torch.device,
    cpu_buffer_file: Path,
) -> None:
    """Makes the buffer, and passes every bucket through it. No reference to the buffer outlives this function."""
    if device.type == "cuda":
        # This turns off the "expandable segments" of torch's CUDA allocator for the buffer. Sharing such memory with
        # another process takes a system call that containers forbid.
        with non_expandable_segments():
            buffer = torch.empty(max(layout.elements_per_bucket), dtype=getattr(torch, layout.dtype), device=device)
    else:
        buffer = _map_buffer(str(cpu_buffer_file), layout, device)

    for receiver in receivers:
        if buffer.is_cuda:  # torch counts a buffer's users by its handles, so each receiver gets a handle of its own.
            _, rebuild_arguments = reduce_tensor(buffer)
            receiver.send(list(rebuild_arguments))
        else:
            receiver.send(str(cpu_buffer_file))

    for bucket in buckets:
        buffer[: len(bucket)] = bucket
        _wait_for_copies(device)
        for receiver in receivers:
            receiver.send("filled")
        for receiver in receivers:
            receiver.recv()  # "taken"


def _map_buffer(handle: Any, layout: WeightLayout, device: torch.device) -> Tensor:
    """Returns the shared buffer. `handle` is the arguments of `rebuild_cuda_tensor`, or on a CPU a file's path."""
    if device.type == "cuda":
        handle[DEVICE_ARGUMENT_INDEX] = device.index  # Each process numbers the GPUs that it sees in its own way.
        return rebuild_cuda_tensor(*handle)
    element_count = max(layout.elements_per_bucket)
    return torch.from_file(handle, shared=True, size=element_count, dtype=getattr(torch, layout.dtype))


def _wait_for_copies(device: torch.device) -> None:
    """Returns once the copies that were queued on a GPU are done, so that the other process may be told of them."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""Takes a role's tensors off its device between its turns.

Each storage is emptied in place and later filled again, as FSDP does. So every view of it stays valid, such as those
into DeepSpeed's flat buffers. Its `offload_states` is missing at stage 0, and needs its own Adam at stage 3.
"""

import ctypes
import gc
import tempfile
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from raylrl.liveness import tick
from raylrl.models.files import cache_folder

MIN_BYTES = 1024  # Counters and flags stay.
PIECE_BYTES = 2**23  # torch rounds pinned memory up to a power of two, which wastes little of a tensor in such pieces.
# For pinned memory that others allocate, such as the copy that vLLM makes of its weights as it falls asleep.
EXACT_PINNED_SIZES = "pinned_max_round_threshold_mb:1"


def tensors_of(*roots: object) -> Iterator[Tensor]:
    """All that can be reached through attributes and containers, gradients included."""
    waiting, seen = list(roots), dict[int, object]()
    while waiting:
        if id(it := waiting.pop()) in seen or issubclass(type(it), type | ModuleType | FunctionType):
            continue
        seen[id(it)] = it
        if isinstance(it, Tensor):
            yield it
            waiting += [*vars(it).values(), it.grad if it.is_leaf else None]
        else:
            waiting += filter(gc.is_tracked, gc.get_referents(it))


def copy_mapped_weights(model: Any) -> None:
    """On a CPU, transformers may leave a weight in its mapped file, whose storage cannot be emptied."""
    for tensor in (it for it in model.parameters() if not it.untyped_storage().resizable()):
        tensor.data = tensor.data.clone()


class Offload:
    """A GPU's tensors wait in host memory, and a CPU's in a file."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._moved: list[tuple[UntypedStorage, int, list[Tensor]]] = []
        self._file: IO[bytes] | None = None

    def move_out(self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = ()) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()  # DeepSpeed works on streams of its own.
        kept = {it.untyped_storage().data_ptr() for it in keep}
        own = (it for it in tensors if it.is_cuda == self._is_cuda and not it.is_meta and it.layout == torch.strided)
        for address, storage in {it.data_ptr(): it for it in map(Tensor.untyped_storage, own)}.items():
            if address not in kept and storage.nbytes() >= MIN_BYTES and storage.resizable():
                self._moved.append((storage, storage.nbytes(), self._saved(storage)))
                storage.resize_(0)
                tick("offload")
        if self._is_cuda:
            torch.cuda.synchronize()
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def move_back(self) -> None:
        if self._file:
            self._file.seek(0)
        for storage, size, pieces in self._moved:
            storage.resize_(size)
            if self._file:
                self._file.readinto(_memory_of(storage))  # type: ignore[attr-defined]
            for place, piece in zip(_pieces_of(storage), pieces, strict=True) if pieces else ():
                place.copy_(piece, non_blocking=True)
            tick("offload")
        if self._is_cuda:
            torch.cuda.synchronize()
        if self._file:
            self._file.close()
        self._moved, self._file = [], None

    def _saved(self, storage: UntypedStorage) -> list[Tensor]:
        if self._is_cuda:
            return [it.to("cpu", non_blocking=True) for it in _pieces_of(storage)]
        self._file = self._file or tempfile.TemporaryFile(dir=cache_folder("offload"))  # noqa: SIM115 (until move_back)
        self._file.write(_memory_of(storage))
        return []


def _pieces_of(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return tuple(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(PIECE_BYTES))


def _memory_of(storage: UntypedStorage) -> Any:
    """Not through numpy, after which torch would refuse to empty the storage."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())

"""How torch's allocator takes a GPU's memory, in a process whose tensors change in size from one call to the next."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

GB = 2**30
EXPANDABLE = "expandable_segments"


def prepare_allocator(device: torch.device, max_gb: float | None) -> None:
    """Call it before a model goes onto the device. A user's own choice of segments in $PYTORCH_ALLOC_CONF is kept.

    By default, torch keeps each freed block for a tensor of at most that size. Every pack that is a little longer than
    the last then takes new memory, until the process holds the whole card. An expandable segment grows in place.
    """
    if device.type != "cuda":
        return
    if EXPANDABLE not in _users_options():
        _set_expandable(True)
    if max_gb:
        limit_gpu_memory(device, max_gb)


def limit_gpu_memory(device: torch.device, max_gb: float) -> None:
    """At this limit, torch frees the blocks that it has cached, and raises OutOfMemoryError if that is not enough."""
    share = max_gb * GB / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device.index)


def ordinary_segments() -> AbstractContextManager[None]:
    """For a tensor that another process will map. Sharing an expandable segment takes a call that containers forbid."""
    return _segments(are_expandable=False)


@contextmanager
def temporary_expandable_segments() -> Iterator[None]:
    """For short-lived tensors in a process that has ordinary segments. Afterwards, the card gets their memory back."""
    with nullcontext() if EXPANDABLE in _users_options() else _segments(are_expandable=True):
        yield
    torch.cuda.empty_cache()


@contextmanager
def _segments(*, are_expandable: bool) -> Iterator[None]:
    were_expandable = torch.cuda.memory._snapshot()["allocator_settings"][EXPANDABLE]
    torch.cuda.empty_cache()  # The cached blocks of one kind are of little use to the other.
    _set_expandable(are_expandable)
    try:
        yield
    finally:
        _set_expandable(were_expandable)


def _users_options() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def _set_expandable(is_on: bool) -> None:
    """torch resets every option that it is not given, so the user's other options are repeated."""
    others = [option for option in _users_options().split(",") if option and EXPANDABLE not in option]
    torch._C._accelerator_setAllocatorSettings(",".join([*others, f"{EXPANDABLE}:{is_on}"]))

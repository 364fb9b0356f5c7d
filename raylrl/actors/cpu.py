"""How a role uses its node's cores and host memory."""

import ctypes
import os
import sys

import psutil

from raylrl.config.settings import Settings

CPU_KV_CACHE_BYTES = 2**30  # For vLLM's cache, or for the transformers engine's prefix cache.
# For a process that computes on CPUs: new pages cost more than the arithmetic on them, so it keeps one heap. The last
# two let freed blocks merge. Without them, aligned tensors fragment that heap without end.
_TUNABLES = ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{it}" for it in _TUNABLES)}


def thread_count(settings: Settings, name: str, peers: int) -> int:
    """Threads for one of the `peers` processes of a role of the model `name`."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)
    roles_at_once = 2 if settings.staleness and settings.colocate is not True else 1  # Sampling beside learning.
    return max(round(cores * settings.models[name].cpu_share) // (peers * roles_at_once), 1)


def release_freed_memory() -> None:
    """glibc would keep it: about a gigabyte for a small model's activations. Elsewhere this does nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

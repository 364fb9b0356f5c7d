"""How a process of the run, such as an engine or a learner's worker, uses its node's cores and host memory."""

import ctypes
import os
import sys

import psutil

from raylrl.config.settings import Settings

CPU_KV_CACHE_BYTES = 2**30  # On a CPU, the size of vLLM's cache, or of the transformers engine's prefix cache.

# Settings of glibc's allocator for a process that computes on CPUs. Getting new pages from the system costs more than
# the arithmetic on them, so the process keeps one heap and never shrinks it.
_MALLOC_TUNABLES = (
    "arena_max=1",
    "mmap_max=0",
    f"trim_threshold={2**40}",
    # These two let freed blocks merge. Without them, aligned tensors fragment the heap without end.
    "tcache_count=0",
    "mxfast=0",
)
KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES)}
"""The environment variable with which such a process is started."""


def thread_count(settings: Settings, name: str, peers: int) -> int:
    """Returns the threads for one process of the model `name`, whose engines or whose learner has `peers` processes."""
    usable_cpus = _usable_cpus()
    physical_cores = psutil.cpu_count(logical=False) or usable_cpus
    cores_of_model = round(min(usable_cpus, physical_cores) * settings.models[name].cpu_share)
    samples_while_learning = settings.staleness and settings.colocate is not True
    processes_at_once = 2 * peers if samples_while_learning else peers
    return max(cores_of_model // processes_at_once, 1)


def _usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux may restrict a process to some of the CPUs.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def release_freed_memory() -> None:
    """Gives the memory that this process has freed back to the system.

    glibc would keep it: about a gigabyte for a small model's activations. With any other C library this does nothing.
    """
    if sys.platform != "linux":
        return
    c_library = ctypes.CDLL(None)
    if hasattr(c_library, "malloc_trim"):
        c_library.malloc_trim(0)

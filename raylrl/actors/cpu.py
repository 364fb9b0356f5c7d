"""Sets how many CPU threads an inference engine or a training worker uses, and how it holds on to host memory."""

import ctypes
import os
import sys

import psutil

from raylrl.config.settings import Settings

CPU_KV_CACHE_BYTES = 2**30  # On a CPU, the size of vLLM's cache, or of the transformers engine's prefix cache.

# Settings of glibc's allocator for a process that computes on CPUs. Getting new pages from the system costs more than
# the arithmetic on them, so the process keeps one heap and never shrinks it.
_MALLOC_TUNABLES = (
    "arena_max=1",  # All threads share one heap.
    "mmap_max=0",  # Large blocks come from that heap too, and not from mappings that are returned when freed.
    f"trim_threshold={2**40}",  # The heap would shrink only with a terabyte free.
    # These two turn off the caches of small blocks, so that freed blocks can merge. Otherwise aligned tensors
    # fragment the heap without end.
    "tcache_count=0",
    "mxfast=0",
)
ENV_VARS_TO_KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES)}
"""The environment in which to start a process that computes on CPUs, so that these settings apply to it."""


def cpu_threads_per_process(settings: Settings, model_name: str, process_count: int) -> int:
    """Returns how many CPU threads one of a model's processes should use.

    The model's share of the node's cores is divided among `process_count` processes, which are either its inference
    engines or its training workers.
    """
    usable_cpus = _usable_cpus()
    physical_cores = psutil.cpu_count(logical=False) or usable_cpus
    cores_of_model = round(min(usable_cpus, physical_cores) * settings.models[model_name].cpu_share)
    # With `staleness` above 0, sampling runs ahead of training, so each of the two gets half of the cores. With
    # `colocate=true` they alternate, so each gets all the cores. `colocate=auto` means false on CPUs.
    samples_while_training = settings.staleness > 0 and settings.colocate is not True
    processes_at_once = 2 * process_count if samples_while_training else process_count
    return max(cores_of_model // processes_at_once, 1)


def _usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux may restrict a process to some of the CPUs.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def release_freed_memory() -> None:
    """Gives the memory that this process has freed back to the system.

    glibc would otherwise keep that memory, which is about a gigabyte for a small model's activations. With any other C
    library, this function does nothing.
    """
    if sys.platform != "linux":
        return
    c_library = ctypes.CDLL(None)  # None opens the libraries that this process has loaded already.
    if hasattr(c_library, "malloc_trim"):
        c_library.malloc_trim(0)  # The argument is how many free bytes to keep.

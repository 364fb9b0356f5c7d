"""Whether freed host memory is kept for the next pass, or handed back for the role whose turn comes next."""

import ctypes
import sys

# For a process that computes on CPUs: new pages cost more than the arithmetic on them, so it keeps one heap. The last
# two let freed blocks merge. Without them, aligned tensors fragment that heap without end.
_TUNABLES = ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{it}" for it in _TUNABLES)}


def release_freed_memory() -> None:
    """glibc would keep it: about a gigabyte for a small model's activations. Elsewhere this does nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""Hands freed host memory back to the system, for the role whose turn comes next."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc would keep it: about a gigabyte for a small model's activations. Elsewhere this does nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

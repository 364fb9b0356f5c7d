"""Tells a process that is slow from one that hangs, so that a deadline can time silence and not work."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

NOISE_BYTES = 2**24  # An idle Ray worker reads, writes and grows a little too.
LOCK_POLL_S = 1
STORAGE = "storage"

_ticks: Counter[str] = Counter()


def tick(work: str) -> None:
    """Says that a piece of this `work` is done, where that leaves no trace in the host's memory or files."""
    _ticks[work] += 1


def ticks(work: str) -> int:
    return _ticks[work]


def process_activity() -> object:
    """It changes while this process or a child downloads, loads or compiles.

    Processor time does not count, as a process that waits for a lost peer in NCCL or CUDA spins.
    """
    processes, size, moved = [psutil.Process(), *psutil.Process().children(recursive=True)], 0, 0
    for process in processes:
        with suppress(psutil.Error, AttributeError):  # It may have ended, and macOS counts no input or output.
            size += process.memory_info().rss
            moved += process.io_counters().read_chars + process.io_counters().write_chars
    return _ticks.total(), {it.pid for it in processes}, size // NOISE_BYTES, moved // NOISE_BYTES


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock on a download or a merge. Waiting for it counts as work, as its holder has a deadline of its own."""
    lock = FileLock(path)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(LOCK_POLL_S)
        tick("lock")
    try:
        yield
    finally:
        lock.release()

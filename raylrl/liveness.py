"""Tells a process that is slow from one that hangs, so that a deadline can limit silence and not work.

Whoever waits for a process asks it for `process_activity` from time to time. If the answer has changed, the process has
made progress. Work that would not show in that answer by itself reports its progress by calling `tick`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

# Memory and I/O are counted in units of this size, as an idle Ray worker reads, writes and grows a little too.
NOISE_BYTES = 2**24
LOCK_POLL_S = 1
STORAGE = "storage"  # This is the kind of work that writing or reading a checkpoint's files ticks.

_tick_counts: Counter[str] = Counter()


def tick(work: str) -> None:
    """Records that this process has finished one more piece of the kind of work that is called `work`."""
    _tick_counts[work] += 1


def ticks(work: str) -> int:
    """Returns how often this process has called `tick` for this kind of work."""
    return _tick_counts[work]


def process_activity() -> object:
    """Returns a value that keeps changing while this process or a child downloads, loads, compiles or ticks.

    Processor time does not count, as a process that waits for a lost peer in NCCL or CUDA spins.
    """
    this_process = psutil.Process()
    processes = [this_process, *this_process.children(recursive=True)]
    memory_bytes = 0
    io_bytes = 0
    for process in processes:
        with suppress(psutil.Error, AttributeError):  # The process may have ended, and macOS has no `io_counters`.
            memory_bytes += process.memory_info().rss
            io_counters = process.io_counters()
            io_bytes += io_counters.read_chars + io_counters.write_chars
    process_ids = {process.pid for process in processes}
    return _tick_counts.total(), process_ids, memory_bytes // NOISE_BYTES, io_bytes // NOISE_BYTES


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock on the file at `path`, so that only one process makes a download or merges a model.

    Waiting for the lock counts as progress, as the process that holds it has a deadline of its own.
    """
    lock = FileLock(path)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=LOCK_POLL_S)
        tick("lock")
    try:
        yield
    finally:
        lock.release()

"""Tells a process that is slow from one that hangs, so that a timeout can count only the time without progress.

Whoever waits for a process asks it for `process_activity` from time to time. If the answer has changed, the process has
made progress. Some work changes neither the process's memory nor its I/O, and so has to call `record_progress`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

# Memory and I/O are counted in units of this size, so that the little that an idle Ray worker reads, writes
# and allocates does not look like progress.
ACTIVITY_UNIT_BYTES = 2**24
LOCK_POLL_S = 1
# Pass this to `record_progress` after writing or reading a checkpoint's file. A wait for a checkpoint watches only this
# kind of work, as training goes on meanwhile and must not pass for progress.
STORAGE_WORK = "storage"

_progress_counts: Counter[str] = Counter()


def record_progress(work: str) -> None:
    """Records that this process has finished one more piece of the kind of work that is called `work`."""
    _progress_counts[work] += 1


def progress_count(work: str) -> int:
    """Returns how often this process has called `record_progress` for this kind of work."""
    return _progress_counts[work]


def process_activity() -> object:
    """Returns a value that keeps changing while this process or one of its children is at work.

    The value is only for comparing with an earlier one. It reflects calls of `record_progress`, new child
    processes (as when compiling), memory (as when loading a model) and I/O (as when downloading). CPU time is left out,
    because a process that hangs in NCCL or CUDA, waiting for a lost peer, still keeps a core busy.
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
    return _progress_counts.total(), process_ids, memory_bytes // ACTIVITY_UNIT_BYTES, io_bytes // ACTIVITY_UNIT_BYTES


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Holds a lock on the file at `path`, so that only one process at a time does work such as a download.

    Waiting for the lock counts as progress, since the process that holds the lock has a timeout of its own.
    """
    lock = FileLock(path)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=LOCK_POLL_S)
        record_progress("lock")
    try:
        yield
    finally:
        lock.release()

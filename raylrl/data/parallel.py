"""A `map` that uses all cores, for the checks of a large file's rows.

The workers are forked, so the function that they run is never pickled. Only the values and the results are.
"""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from raylrl.console import say
from raylrl.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
SERIAL_VALUES = 4000
"""How many values the calling process maps itself, before it forks any worker."""
# A chunk, which a worker takes in one piece, ends at whichever of these limits it reaches first.
CHUNK_VALUES = 1000
CHUNK_BYTES = 2**19
MAX_WORKERS = 16
CHUNKS_PER_WORKER = 3
"""How many chunks may be waiting for each worker. This bounds the memory that the values in flight take."""

Chunk = list[bytes]
"""The pickles of some consecutive values."""


class ChunkResult(NamedTuple):
    results: list[Any]
    messages: str
    """What the function printed to standard error meanwhile."""


_function_of_worker: Callable[[Any], Any]  # This is set only in a worker, to the function that it was forked to run.


def parallel_map(function: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
    """Yields the function's result for each value, in order. The function must keep no state, as workers run it.

    The first values stay in this process. So a small file forks nothing, and a tokenizer is loaded once, before the
    workers are forked.
    """
    remaining_values = iter(values)
    yield from map(function, islice(remaining_values, SERIAL_VALUES))
    workers = worker_count()
    if workers == 1:
        yield from map(function, remaining_values)
        return
    messages_shown = set()
    for results, messages in _map_in_workers(function, _chunks(remaining_values), workers):
        if messages and messages not in messages_shown:  # Each worker would repeat the same warning.
            messages_shown.add(messages)
            say(messages)
        yield from results


def worker_count() -> int:
    """Returns how many workers to fork, or 1 where forking is not possible or not safe.

    Forking is safe only on Linux, and only before Ray has started its threads. A daemon may not have children.
    """
    ray = sys.modules.get("ray")
    has_ray_started = ray is not None and ray.is_initialized()
    if sys.platform != "linux" or multiprocessing.current_process().daemon or has_ray_started:
        return 1
    usable_cores = len(os.sched_getaffinity(0))
    return min(usable_cores, MAX_WORKERS)


def _chunks(values: Iterable[Any]) -> Iterator[Chunk]:
    chunk = []
    chunk_bytes = 0
    for value in values:
        pickled_value = pickle.dumps(value)
        chunk.append(pickled_value)
        chunk_bytes += len(pickled_value)
        if chunk_bytes >= CHUNK_BYTES or len(chunk) == CHUNK_VALUES:
            yield chunk
            chunk = []
            chunk_bytes = 0
    if chunk:
        yield chunk


def _map_in_workers(function: Callable[[Any], Any], chunks: Iterator[Chunk], workers: int) -> Iterator[ChunkResult]:
    """Yields the result of each chunk, in order. If no worker can be started, this process does the work itself."""
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return
    children_before = set(multiprocessing.active_children())
    pending: deque[Future[ChunkResult]] = deque()
    try:
        pool = ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(function,)
        )
        pending.append(pool.submit(_map_chunk, first_chunk))  # The first submission forks the workers.
    except OSError:  # A container may have no /dev/shm, or a limit on its processes.
        for worker in set(multiprocessing.active_children()) - children_before:
            worker.kill()
        for chunk in chain([first_chunk], chunks):
            yield ChunkResult([function(pickle.loads(pickled_value)) for pickled_value in chunk], messages="")
        return
    try:
        for chunk in chunks:
            pending.append(pool.submit(_map_chunk, chunk))
            if len(pending) > workers * CHUNKS_PER_WORKER:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    except BrokenProcessPool:
        raise RunError("A process that checks rows died. Check this machine for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function_of_worker
    _function_of_worker = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A tokenizer's threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Ends this worker once its parent has ended, so that a killed command leaves no worker behind."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _map_chunk(chunk: Chunk) -> ChunkResult:
    """Runs in a worker, and applies the worker's function to each value of the chunk."""
    with redirect_stderr(io.StringIO()) as captured_stderr:
        results = [_function_of_worker(pickle.loads(pickled_value)) for pickled_value in chunk]
    return ChunkResult(results, messages=captured_stderr.getvalue().rstrip())

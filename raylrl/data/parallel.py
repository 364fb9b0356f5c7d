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
# Values are sent to the workers in chunks. A chunk ends once it has this many values, or this many pickled bytes.
CHUNK_VALUES = 1000
CHUNK_BYTES = 2**19
MAX_WORKERS = 16
CHUNKS_PER_WORKER = 3
"""How many chunks may be waiting for each worker. This bounds the memory that the values in flight take."""

Chunk = list[bytes]
"""The pickles of some consecutive values."""


class ChunkResult(NamedTuple):
    """What a worker sends back for one chunk."""

    results: list[Any]
    """The function's result for each value of the chunk."""
    stderr_text: str
    """What the function printed to standard error while it worked on the chunk, such as warnings."""


_function_of_worker: Callable[[Any], Any]
"""The function that this process maps, if it is a worker. `_start_worker` sets it, and the parent leaves it unset."""


def parallel_map(function: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
    """Yields the function's result for each value, in order.

    The function must not rely on state that it changes, because each worker changes only its own copy of that state.

    This process maps the first `SERIAL_VALUES` values itself. So a small file needs no workers. And whatever the
    function loads on its first call, such as a tokenizer, is loaded once, and the forked workers inherit it.
    """
    remaining_values = iter(values)
    yield from map(function, islice(remaining_values, SERIAL_VALUES))
    process_count = worker_count()
    if process_count == 1:
        yield from map(function, remaining_values)
        return
    texts_shown = set()
    for results, stderr_text in _map_in_workers(function, _pickle_in_chunks(remaining_values), process_count):
        if stderr_text and stderr_text not in texts_shown:  # Every worker may give the same warning. Show it once.
            texts_shown.add(stderr_text)
            say(stderr_text)
        yield from results


def worker_count() -> int:
    """Returns how many workers to fork, or 1 where forking is not possible or not safe.

    Forking is safe only on Linux, and only before Ray has started its threads. Also, `multiprocessing` does not let a
    daemon process start children.
    """
    ray = sys.modules.get("ray")  # Ray is slow to import, and cannot have started if nothing has imported it.
    has_ray_started = ray is not None and ray.is_initialized()
    if sys.platform != "linux" or multiprocessing.current_process().daemon or has_ray_started:
        return 1
    usable_cores = len(os.sched_getaffinity(0))
    return min(usable_cores, MAX_WORKERS)


def _pickle_in_chunks(values: Iterable[Any]) -> Iterator[Chunk]:
    """Yields the values' pickles in chunks. Each value is pickled here so that a chunk's size in bytes is known."""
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


def _map_in_workers(
    function: Callable[[Any], Any], chunks: Iterator[Chunk], process_count: int
) -> Iterator[ChunkResult]:
    """Yields the result of each chunk, in order. If no worker can be started, this process does the work itself."""
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return
    children_before = set(multiprocessing.active_children())
    pending: deque[Future[ChunkResult]] = deque()  # The oldest chunk comes first.
    try:
        pool = ProcessPoolExecutor(
            max_workers=process_count,
            mp_context=multiprocessing.get_context("fork"),
            initializer=_start_worker,
            initargs=(function,),
        )
        pending.append(pool.submit(_map_chunk, first_chunk))  # The first submission forks the workers.
    except OSError:  # A container may have no /dev/shm, or a limit on its processes.
        # Some workers may have been forked before the failure, and would wait for work forever.
        forked_workers = set(multiprocessing.active_children()) - children_before
        for worker in forked_workers:
            worker.kill()
        for chunk in chain([first_chunk], chunks):
            results = [function(pickle.loads(pickled_value)) for pickled_value in chunk]
            yield ChunkResult(results, stderr_text="")  # This process's own stderr reaches the user directly.
        return
    try:
        for chunk in chunks:
            pending.append(pool.submit(_map_chunk, chunk))
            if len(pending) > process_count * CHUNKS_PER_WORKER:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    except BrokenProcessPool:
        raise RunError("A process that checks rows died. Check this machine for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    """Runs once in each new worker. It keeps `function` in a global, so that no chunk has to carry a pickle of it."""
    global _function_of_worker
    _function_of_worker = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A tokenizer's threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but only the parent handles it.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Ends this worker once its parent has ended, so that a killed command leaves no worker behind."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()  # This blocks until the parent has ended.
        os._exit(1)  # `sys.exit` would end only this thread.


def _map_chunk(chunk: Chunk) -> ChunkResult:
    """Runs in a worker, and applies the worker's function to each value of the chunk."""
    with redirect_stderr(io.StringIO()) as captured_stderr:
        results = [_function_of_worker(pickle.loads(pickled_value)) for pickled_value in chunk]
    return ChunkResult(results, stderr_text=captured_stderr.getvalue().rstrip())

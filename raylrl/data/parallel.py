"""`map` over all cores, for the checks of a large source's rows."""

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
from typing import Any, TypeVar

from raylrl.console import say
from raylrl.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
SERIAL_VALUES = 4000
CHUNK_VALUES, CHUNK_BYTES = 1000, 2**19
MAX_WORKERS, CHUNKS_PER_WORKER = 16, 3

_function: Callable[[Any], Any]  # In a worker, what it was forked to run.


def parallel_map(function: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
    """The results in order. `function` must keep no state, as forked processes run it. It is not pickled.

    The first values stay in this process. So a small source forks nothing, and a tokenizer is loaded only once.
    """
    values = iter(values)
    yield from map(function, islice(values, SERIAL_VALUES))
    if (workers := worker_count()) == 1:
        yield from map(function, values)
        return
    said = set[str]()
    for results, lines in _in_workers(function, _chunks(values), workers):
        if lines and lines not in said:  # Each worker would repeat a warning.
            said.add(lines)
            say(lines)
        yield from results


def worker_count() -> int:
    """Forking is safe only on Linux, and only before Ray has started its threads."""
    ray = sys.modules.get("ray")
    if sys.platform != "linux" or multiprocessing.current_process().daemon or (ray and ray.is_initialized()):
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


def _chunks(values: Iterable[Any]) -> Iterator[list[bytes]]:
    chunk, size = [], 0
    for content in map(pickle.dumps, values):
        chunk.append(content)
        size += len(content)
        if size >= CHUNK_BYTES or len(chunk) == CHUNK_VALUES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _in_workers(
    function: Callable[[Any], R], chunks: Iterator[list[bytes]], workers: int
) -> Iterator[tuple[list[R], str]]:
    if (first := next(chunks, None)) is None:
        return
    earlier = set(multiprocessing.active_children())
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
        pending: deque[Future[tuple[list[Any], str]]] = deque([pool.submit(_run, first)])
    except OSError:  # A container may have no /dev/shm, or a limit on its processes.
        for worker in set(multiprocessing.active_children()) - earlier:
            worker.kill()
        yield from (([function(pickle.loads(it)) for it in chunk], "") for chunk in chain([first], chunks))
        return
    try:
        for chunk in chunks:
            pending.append(pool.submit(_run, chunk))
            if len(pending) > workers * CHUNKS_PER_WORKER:
                yield pending.popleft().result()
        yield from (it.result() for it in pending)
    except BrokenProcessPool:
        raise RunError("A process that checks rows died. Check this machine for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A tokenizer's threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(chunk: list[bytes]) -> tuple[list[Any], str]:
    """The results, and what was said meanwhile."""
    with redirect_stderr(io.StringIO()) as said:
        return [_function(pickle.loads(it)) for it in chunk], said.getvalue().rstrip()

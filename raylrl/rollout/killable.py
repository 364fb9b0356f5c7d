"""Runs a task's own function in a process that can be killed, on that process's main thread, where alarms work."""

import asyncio
import ctypes
import functools
import inspect
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from raylrl.errors import CallExpired, UsageError
from raylrl.tasks.user_code import FRAMES_ELSEWHERE, UserModule, frames_of
from raylrl.tasks.user_folders import Layout, adopt, layout

DEFAULT_PROCESSES = min(os.cpu_count() or 1, 8)
SET_PARENT_DEATH_SIGNAL = 1

_pools: dict[object, tuple[tuple[UserModule, ...], ProcessPool]] = {}


async def call_in_process(
    function: Callable[..., Any],
    *arguments: Any,
    timeout_s: float | None = 30,
    processes: int | None = None,
    modules: tuple[UserModule, ...] = (),
    importable: tuple[UserModule, ...] = (),
) -> Any:
    """The deadline runs from when a process, which has loaded `modules`, takes the call up.

    `importable` has the user's other files, whose neighbours the function may import.
    """
    name = getattr(function, "__name__", "the function")
    pool = _pool(processes or DEFAULT_PROCESSES, modules, importable)
    future = pool.schedule(_run, [cloudpickle.dumps((function, arguments))], timeout=timeout_s)
    try:
        result, error = cloudpickle.loads(await asyncio.wrap_future(future))
    except TimeoutError:
        raise CallExpired(f"{name} did not finish within {timeout_s:g} s") from None
    except ProcessExpired as expired:
        raise CallExpired(f"{name} ended its process, with status {expired.exitcode}") from None
    if isinstance(error, SystemExit):
        raise CallExpired(f"{name} called sys.exit({error.code:.40})")
    if error is not None:
        raise error
    return result


def _pool(processes: int, modules: tuple[UserModule, ...], importable: tuple[UserModule, ...]) -> ProcessPool:
    """A process that overruns is replaced. So are all, once one of their files has been edited."""
    files = tuple(module for module in importable if module.source is not None)
    code = modules + files
    key = processes, len(modules), tuple(module.location for module in code)
    if key in _pools and _pools[key][0] != code:
        threading.Thread(target=_end, args=[_pools.pop(key)[1]], daemon=True).start()
    if key not in _pools:
        context: Any = multiprocessing.get_context("spawn")  # Ray's threads would not survive a fork.
        beginning = [modules, files, layout()]
        _pools[key] = code, ProcessPool(processes, initializer=_begin, initargs=beginning, context=context)
    return _pools[key][1]


def _end(pool: ProcessPool) -> None:
    pool.close()
    pool.join()


def _begin(modules: tuple[UserModule, ...], importable: tuple[UserModule, ...], folders: Layout) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        multiprocessing.set_start_method("fork", force=True)  # A spawned child could not import a user's file.
    adopt(folders)
    for module in importable:
        module.make_importable()
    for module in modules:
        with suppress(UsageError):  # The call that needs it will say so.
            module.load()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a client that a module keeps is tied to it."""
    return asyncio.new_event_loop()


def completed(result: Any) -> Any:
    """Within such a process: what a function has returned, awaited if the function is async."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _run(call: bytes) -> bytes:
    try:
        function, arguments = cloudpickle.loads(call)
        result = completed(function(*arguments))
        return bytes(cloudpickle.dumps((result, None)))
    except SystemExit as error:  # As when it runs a reply. Raised again as it is, it would end the rollout worker.
        return bytes(cloudpickle.dumps((None, SystemExit(str(error.code)))))
    except Exception as error:
        return bytes(cloudpickle.dumps((None, _portable(error))))


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:  # Many libraries' errors cannot be rebuilt from their arguments.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    setattr(copy, FRAMES_ELSEWHERE, frames_of(error))
    return copy

"""Runs a task's own function in a helper process. A task asks for this with `ctx.call(function, ...)`.

A helper process can be killed if the function hangs. The function also runs on that process's main thread, which is
the only thread where alarms work. A `UserModule` is one of the user's Python files, or a module that a setting names.
"""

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
from typing import Any, NamedTuple

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from raylrl.errors import CallExpired, UsageError
from raylrl.tasks.user_code import REMOTE_FRAMES_ATTRIBUTE, UserModule, traceback_frames
from raylrl.tasks.user_folders import UserFolderStates, restore_user_folders, user_folder_states

DEFAULT_PROCESSES = min(os.cpu_count() or 1, 8)
PR_SET_PDEATHSIG = 1  # The option of prctl that has the kernel signal a process when its parent dies.


class _PoolKey(NamedTuple):
    """Calls that agree in these fields share a pool of helper processes."""

    processes: int
    preloaded_count: int
    module_locations: tuple[str, ...]


class _StartedPool(NamedTuple):
    pool: ProcessPool
    modules: tuple[UserModule, ...]
    """The modules, with their source, as they were when the pool started."""


_started_pools: dict[_PoolKey, _StartedPool] = {}


async def call_in_process(
    function: Callable[..., Any],
    *arguments: Any,
    timeout_s: float | None = 30,
    processes: int | None = None,
    preloaded_modules: tuple[UserModule, ...] = (),
    importable_modules: tuple[UserModule, ...] = (),
) -> Any:
    """Returns `function(*arguments)` from one of `processes` helper processes, or raises what the function raised.

    Raises `CallExpired` if the function overruns `timeout_s`, ends its process or calls `sys.exit`. The deadline runs
    only from when a helper process takes the call up.

    A helper process loads `preloaded_modules` as it starts. It does not load `importable_modules`, but makes
    those files, and the files beside them that they import, available to `import`.
    """
    name = getattr(function, "__name__", "the function")
    pool = _pool_for(processes or DEFAULT_PROCESSES, preloaded_modules, importable_modules)
    pickled_call = cloudpickle.dumps((function, arguments))
    future = pool.schedule(_run_pickled_call, [pickled_call], timeout=timeout_s)
    try:
        result, error = cloudpickle.loads(await asyncio.wrap_future(future))
    except TimeoutError:
        raise CallExpired(f"{name} did not finish within {timeout_s:g} s") from None
    except ProcessExpired as expired:
        raise CallExpired(f"{name} ended its process, with status {expired.exitcode}") from None
    if isinstance(error, SystemExit):
        # `_run_pickled_call` has made the code a string, of which the first 40 characters are shown.
        raise CallExpired(f"{name} called sys.exit({error.code:.40})")
    if error is not None:
        raise error
    return result


def _pool_for(
    processes: int, preloaded: tuple[UserModule, ...], importable_modules: tuple[UserModule, ...]
) -> ProcessPool:
    """Returns the pool of helper processes for these modules, which starts on first use.

    Pebble's pool replaces a single process that overruns. This function replaces the whole pool once the source of
    one of the modules has changed.
    """
    # An installed module has no `source`, and a helper process can import it without help.
    importable_files = tuple(module for module in importable_modules if module.source is not None)
    all_modules = preloaded + importable_files
    key = _PoolKey(processes, len(preloaded), tuple(module.location for module in all_modules))
    if key in _started_pools and _started_pools[key].modules != all_modules:
        outdated = _started_pools.pop(key)
        threading.Thread(target=_shut_down, args=[outdated.pool], daemon=True).start()
    if key not in _started_pools:
        context: Any = multiprocessing.get_context("spawn")  # Ray's threads would not survive a fork.
        user_folders = user_folder_states()  # With these, a helper resolves the user's imports as this process does.
        setup_arguments = [preloaded, importable_files, user_folders]
        pool = ProcessPool(processes, initializer=_set_up_helper, initargs=setup_arguments, context=context)
        _started_pools[key] = _StartedPool(pool, all_modules)
    return _started_pools[key].pool


def _shut_down(pool: ProcessPool) -> None:
    """Lets the pool finish the calls that it has, and ends its processes."""
    pool.close()
    pool.join()


# The rest of this file runs in a helper process.


def _set_up_helper(
    preloaded: tuple[UserModule, ...], importable_modules: tuple[UserModule, ...], user_folders: UserFolderStates
) -> None:
    """Prepares a new helper process to run the user's functions."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # The helper then cannot outlive the process that started it.
        # If the user's function starts processes, they must be forks. A spawned one could not import a user's file.
        multiprocessing.set_start_method("fork", force=True)
    restore_user_folders(user_folders)
    for module in importable_modules:
        module.make_importable()
    for module in preloaded:
        with suppress(UsageError):  # If a module cannot be loaded, the call that needs it will say so.
            module.load()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop for all calls in this process.

    A user's module may keep an async client from call to call, and such a client works on only one loop.
    """
    return asyncio.new_event_loop()


def awaited_if_async(result: Any) -> Any:
    """In a helper process: returns what a function has returned, after awaiting it if the function is async."""
    if inspect.isawaitable(result):
        return _event_loop().run_until_complete(result)
    return result


def _run_pickled_call(pickled_call: bytes) -> bytes:
    """Runs a pickled (function, arguments). Returns a pickled (result, None), or else (None, error)."""
    try:
        function, arguments = cloudpickle.loads(pickled_call)
        result = awaited_if_async(function(*arguments))
        return bytes(cloudpickle.dumps((result, None)))
    except SystemExit as error:  # This happens if the function executes a reply's code that exits.
        return bytes(cloudpickle.dumps((None, SystemExit(str(error.code)))))
    except Exception as error:
        return bytes(cloudpickle.dumps((None, _picklable_copy(error))))


def _picklable_copy(error: Exception) -> Exception:
    """Returns a copy of the error that survives pickling, with its traceback's frames attached for the report."""
    try:
        copy: Exception = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:  # Many libraries' errors cannot be rebuilt from their arguments.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    # Pickling loses the traceback, so its frames travel in an attribute, from which the calling process prints them.
    setattr(copy, REMOTE_FRAMES_ATTRIBUTE, traceback_frames(error))
    return copy

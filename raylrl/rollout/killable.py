"""Runs a task's own function in a process that can be killed, on that process's main thread, where alarms work."""

import asyncio
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
from pebble import ProcessExpired, ProcessPool

from raylrl.errors import SandboxFailure

T = TypeVar("T")
MAX_PROCESSES = 8
SET_PARENT_DEATH_SIGNAL = 1


async def call_in_process(function: Callable[..., T], *arguments: Any, timeout_s: float = 30) -> T:
    name = getattr(function, "__name__", "the function")
    future = _pool().schedule(_run, [cloudpickle.dumps((function, arguments))], timeout=timeout_s)
    try:
        return cloudpickle.loads(await asyncio.wrap_future(future))
    except TimeoutError:
        raise SandboxFailure(f"{name} did not finish within {timeout_s:g} s") from None
    except ProcessExpired as error:
        raise SandboxFailure(f"{name} ended its process, with status {error.exitcode}") from None


@functools.cache
def _pool() -> ProcessPool:
    """The deadline of a call runs from when a process takes it up. A process that overruns is replaced."""
    processes = min(os.cpu_count() or 1, MAX_PROCESSES)
    context: Any = multiprocessing.get_context("spawn")  # Ray's threads would not survive a fork.
    return ProcessPool(processes, initializer=_die_with_parent, context=context)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _run(call: bytes) -> bytes:
    function, arguments = cloudpickle.loads(call)
    return bytes(cloudpickle.dumps(function(*arguments)))

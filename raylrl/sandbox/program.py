"""The process that runs a program. Once the program starts, nothing that this process says is trusted."""

import atexit
import builtins
import ctypes
import linecache
import logging
import math
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import traceback
import types
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil

from raylrl.sandbox.confinement import Confinement
from raylrl.sandbox.figures import Camera
from raylrl.sandbox.protocol import MB, OUT_OF_MEMORY_EXIT, Program

READY = b"ready"
FILE_NAME = "program.py"
FIGURE_PIPE, HANDSHAKE = 3, 4
MAX_OPEN_FILES = 64
SPARE_CPU_S = 5
SPARE_FRAMES = 30  # Ours lie beneath the program's, and count towards the recursion limit.
SET_PARENT_DEATH_SIGNAL = 1


def become(
    order: Program, folder: Path, confinement: Confinement | None, seal: bytes, descriptors: list[int]
) -> NoReturn:
    """Call it in a fresh fork. `descriptors` are for the three standard streams, figures and the handshake."""
    try:
        _take_over(descriptors)
        with socket.socket(fileno=HANDSHAKE) as handshake:
            _enter(folder)
            _limit(order)
            listeners = [confinement.apply(folder)] if confinement else []
            socket.send_fds(handshake, [READY], listeners)
            for listener in listeners:
                os.close(listener)
        _prepare_ending(Camera(seal))
        status = _run(order.code)
        # Python's own ending waits for threads, runs what atexit holds, and closes the files that were left open.
        ctypes.pythonapi.Py_Exit(status)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _take_over(descriptors: list[int]) -> None:
    """Leaves no other descriptor of the supervisor's open."""
    os.setpgid(0, 0)
    spare = max(*descriptors, HANDSHAKE) + 1
    moved = [os.dup2(descriptor, spare + place) for place, descriptor in enumerate(descriptors)]
    for place, descriptor in enumerate(moved):
        os.dup2(descriptor, place)
    os.closerange(len(descriptors), spare + len(descriptors))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _enter(folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(HOME=str(folder), TMPDIR=str(folder))
    tempfile.tempdir = None
    sys.argv = [FILE_NAME]
    sys.path.insert(0, str(folder))
    sys.setrecursionlimit(sys.getrecursionlimit() + SPARE_FRAMES)
    # The supervisor's streams remember its log file as seekable, which the pipes now in its place are not.
    sys.stdout = sys.__stdout__ = open(1, "w", errors="surrogateescape", closefd=False)  # type: ignore[misc] # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # type: ignore[misc] # noqa: SIM115
    random.seed(0)
    np.random.seed(0)


def _limit(order: Program) -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and the supervisor would not hear.
    limits = {
        resource.RLIMIT_FSIZE: int(order.files_mb * MB),
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: math.ceil(order.timeout_s) + SPARE_CPU_S,  # In case the supervisor is killed.
    }
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = psutil.Process().memory_info().vms + order.memory_mb * MB
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def _prepare_ending(camera: Camera) -> None:
    """Forgets what the supervisor does at its exit, such as removing our folder. The rest runs in reverse order."""
    finalizers: Any = weakref.finalize
    finalizers._registry.clear()
    finalizers._registered_with_atexit = False
    atexit._clear()
    atexit.register(_spare_modules, set(sys.modules) - {"__main__", "builtins", "sys"})
    atexit.register(logging.shutdown)
    atexit.register(_send_figures, camera, os.getpid())
    c_library = ctypes.CDLL(None)
    if hasattr(c_library, "on_exit"):  # Once Python has ended, this skips the slow destructors of C++ libraries.
        c_library.on_exit(c_library._exit, None)


def _spare_modules(inherited: set[str]) -> None:
    """Keeps Python from taking the parent's libraries apart, which would take longer than most programs do."""
    spared = [sys.modules.pop(name, None) for name in inherited]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(spared))


def _send_figures(camera: Camera, first_pid: int) -> None:
    if os.getpid() != first_pid:
        return
    try:
        camera.send(FIGURE_PIPE)
    except Exception as error:  # A figure that cannot be drawn is the program's error, which atexit would ignore.
        status = _report(error)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def _run(code: str) -> int:
    """Returns the exit status. It keeps no reference to the program's objects, which are freed as Python ends."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=FILE_NAME, __builtins__=builtins)
    linecache.cache[FILE_NAME] = (len(code), None, code.splitlines(keepends=True), FILE_NAME)
    try:
        exec(compile(code, FILE_NAME, "exec"), vars(module))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return (stop.code % 256 or 1) if stop.code else 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        return _report(error)
    return 0


def _report(error: BaseException) -> int:
    """Prints the traceback, less our own frame. Returns the exit status."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    traceback.print_exception(type(error), error, frames)
    return OUT_OF_MEMORY_EXIT if isinstance(error, MemoryError) else 1

"""The process that runs a program. Once the program starts, nothing that this process says is trusted."""

import atexit
import ctypes
import linecache
import math
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import threading
import traceback
import types
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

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
SET_PARENT_DEATH_SIGNAL = 1


def become(
    order: Program, folder: Path, confinement: Confinement | None, seal: bytes, descriptors: list[int]
) -> NoReturn:
    """Call it in a fresh fork. `descriptors` are for standard output, standard error, figures and the handshake."""
    status = 1
    try:
        _take_over(descriptors)
        with socket.socket(fileno=HANDSHAKE) as handshake:
            _enter(folder)
            _limit(order)
            listeners = [confinement.apply(folder)] if confinement else []
            socket.send_fds(handshake, [READY], listeners)
            for listener in listeners:
                os.close(listener)
        status = _run(order.code, seal)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                with suppress(ValueError, AttributeError):  # The program may have closed, detached or replaced it.
                    stream.flush()  # type: ignore[union-attr]
        finally:
            os._exit(status)


def _take_over(descriptors: list[int]) -> None:
    """Leaves standard input empty, and no other descriptor of the supervisor's open."""
    os.setpgid(0, 0)
    wanted = [os.open(os.devnull, os.O_RDONLY), *descriptors]
    spare = max(*wanted, HANDSHAKE) + 1
    moved = [os.dup2(descriptor, spare + place) for place, descriptor in enumerate(wanted)]
    for place, descriptor in enumerate(moved):
        os.dup2(descriptor, place)
    os.closerange(len(wanted), spare + len(wanted))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _enter(folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(HOME=str(folder), TMPDIR=str(folder))
    tempfile.tempdir = None
    sys.argv = [FILE_NAME]
    sys.path.insert(0, str(folder))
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


def _run(code: str, seal: bytes) -> int:
    """The exit status."""
    camera, pid = Camera(seal), os.getpid()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = FILE_NAME
    linecache.cache[FILE_NAME] = (len(code), None, code.splitlines(keepends=True), FILE_NAME)
    atexit._clear()  # Those are the supervisor's.
    # The supervisor's streams remember its log file as seekable, which the pipes now in its place are not.
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc] # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # type: ignore[misc] # noqa: SIM115
    try:
        try:
            exec(compile(code, FILE_NAME, "exec"), vars(module))
        except SystemExit as stop:
            if isinstance(stop.code, int) and stop.code:
                return stop.code % 256 or 1
            if not isinstance(stop.code, int | None):
                print(stop.code, file=sys.stderr)
                return 1
        threading._shutdown()  # type: ignore[attr-defined]  # Waits for threads and pools, as Python does at its end.
        atexit._run_exitfuncs()
        if os.getpid() == pid:
            camera.send(os.fdopen(FIGURE_PIPE, "wb"))
        vars(module).clear()  # Which closes the files that the program left open.
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        traceback.print_exception(type(error), error, frames)
        return OUT_OF_MEMORY_EXIT if isinstance(error, MemoryError) else 1
    return 0

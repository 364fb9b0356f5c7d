"""The process that runs a sandboxed program. It is a fork of the program's supervisor, which watches its limits.

The process limits and confines itself, tells the supervisor that it is ready, and then runs the program's code as
`__main__`. Once that code starts, nothing that this process says is trusted, as a model wrote the code.

The program's *figures* are the Matplotlib charts that it draws. They are sent to the supervisor as the process exits.
"""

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
from raylrl.sandbox.figures import FigureRecorder
from raylrl.sandbox.protocol import BYTES_PER_MB, OUT_OF_MEMORY_EXIT_CODE, Program

READY_MESSAGE = b"ready"  # What the process sends to its supervisor once it is confined.
FILE_NAME = "program.py"  # The name of the program in its tracebacks and in `sys.argv`.

# The numbers of the process's file descriptors. Standard input is 0.
STDOUT = 1
STDERR = 2
FIGURE_PIPE = 3
HANDSHAKE_SOCKET = 4

MAX_OPEN_FILES = 64
EXTRA_CPU_S = 5  # The kernel's limit on CPU time is this far above the timeout that the supervisor enforces.
EXTRA_STACK_FRAMES = 30  # The sandbox's own stack frames count towards the program's recursion limit.
PR_SET_PDEATHSIG = 1  # The option of prctl that has the kernel signal a process when its parent dies.
LINE_BUFFERED = 1


def run_program_and_exit(
    program: Program, folder: Path, confinement: Confinement | None, seal: bytes, descriptors: list[int]
) -> NoReturn:
    """Turns a fresh fork into the program's process, runs the program in `folder`, and exits.

    `descriptors` are, in this order: standard input, output and error, the pipe for figures, and the socket for the
    handshake with the supervisor. `seal` is a random value that is sent with each figure, by which the supervisor tells
    real figures from other bytes that the program writes to that pipe. With `confinement` None, only the limits apply.
    """
    try:
        _detach_from_supervisor(descriptors)
        with socket.socket(fileno=HANDSHAKE_SOCKET) as handshake:
            _reset_interpreter(folder)
            _set_limits(program)
            # Confining returns seccomp's listener: a descriptor on which the supervisor allows or refuses system calls.
            listeners = [confinement.confine_this_process(folder)] if confinement else []
            socket.send_fds(handshake, [READY_MESSAGE], listeners)
            for listener in listeners:
                os.close(listener)
        _prepare_exit(FigureRecorder(seal))
        exit_status = _run_as_main(program.code)
        # Python's own ending waits for threads, runs what atexit holds, and closes the files that were left open.
        ctypes.pythonapi.Py_Exit(exit_status)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # This is reached only if the set-up failed. A fork must never return into the supervisor's code.


def _detach_from_supervisor(descriptors: list[int]) -> None:
    """Starts a process group, renumbers `descriptors` as 0, 1, 2 and so on, and closes the supervisor's others."""
    os.setpgid(0, 0)  # This process becomes the leader of a new group.
    # The descriptors first move above all numbers in use, so that renumbering one cannot overwrite another.
    first_free = max(*descriptors, HANDSHAKE_SOCKET) + 1
    moved = [os.dup2(descriptor, first_free + index) for index, descriptor in enumerate(descriptors)]
    for index, descriptor in enumerate(moved):
        os.dup2(descriptor, index)
    os.closerange(len(descriptors), first_free + len(descriptors))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _reset_interpreter(folder: Path) -> None:
    """Makes this interpreter look as if `python program.py` had started it in `folder`, with fixed random seeds."""
    os.chdir(folder)
    os.environ.update(HOME=str(folder), TMPDIR=str(folder))
    tempfile.tempdir = None  # The module then reads TMPDIR again.
    sys.argv = [FILE_NAME]
    sys.path.insert(0, str(folder))
    sys.setrecursionlimit(sys.getrecursionlimit() + EXTRA_STACK_FRAMES)
    # New stream objects are needed. The inherited ones were opened on the supervisor's log file, and still assume that
    # they can seek, although their descriptors are pipes now.
    stdout = open(STDOUT, "w", errors="surrogateescape", closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = stdout  # type: ignore[misc]
    stderr = open(STDERR, "w", buffering=LINE_BUFFERED, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = stderr  # type: ignore[misc]
    random.seed(0)
    np.random.seed(0)


def _set_limits(program: Program) -> None:
    """Sets the kernel's limits on this process. They are hard limits, so the program cannot raise them."""
    # Python ignores the signal for a file that grows too large, and the supervisor would then not hear of it.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    limits = {
        resource.RLIMIT_FSIZE: int(program.max_written_mb * BYTES_PER_MB),
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: math.ceil(program.timeout_s) + EXTRA_CPU_S,  # In case the supervisor is killed.
    }
    if sys.platform == "linux":
        inherited_address_space = psutil.Process().memory_info().vms
        limits[resource.RLIMIT_AS] = inherited_address_space + program.max_memory_mb * BYTES_PER_MB
    for kind, wanted_limit in limits.items():
        _, hard_limit = resource.getrlimit(kind)
        limit = wanted_limit if hard_limit == resource.RLIM_INFINITY else min(wanted_limit, hard_limit)
        resource.setrlimit(kind, (limit, limit))


def _prepare_exit(recorder: FigureRecorder) -> None:
    """Replaces the exit handlers that came from the supervisor, one of which would remove the program's folder."""
    # Neither module has a public way to drop all of its handlers. `weakref.finalize` runs its own from one atexit
    # handler, and resetting its flag makes it register that handler again if the program creates a finalizer.
    finalizers: Any = weakref.finalize
    finalizers._registry.clear()
    finalizers._registered_with_atexit = False
    atexit._clear()

    # The handlers below run after the program's own, and the last one registered runs first.
    inherited_modules = set(sys.modules) - {"__main__", "builtins", "sys"}
    atexit.register(_skip_teardown_of, inherited_modules)
    atexit.register(logging.shutdown)
    atexit.register(_send_figures, recorder, os.getpid())

    c_library = ctypes.CDLL(None)
    # Once Python has ended, C's `exit` would run the slow destructors of C++ libraries. Registered as the first handler
    # to run, `_exit` ends the process before those, with the same status. Not every C library has `on_exit`.
    if hasattr(c_library, "on_exit"):
        c_library.on_exit(c_library._exit, None)


def _skip_teardown_of(module_names: set[str]) -> None:
    """Keeps Python from taking these modules apart as it ends, which would take longer than most programs do."""
    modules = [sys.modules.pop(name, None) for name in module_names]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))  # The leaked reference keeps them from being freed.


def _send_figures(recorder: FigureRecorder, original_pid: int) -> None:
    """Sends the program's figures to the supervisor, unless this process is a fork that the program made."""
    if os.getpid() != original_pid:
        return
    try:
        recorder.send(FIGURE_PIPE)
    except Exception as error:  # A figure that cannot be drawn is the program's error, which atexit would ignore.
        exit_status = _report_error(error)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(exit_status)


def _run_as_main(code: str) -> int:
    """Runs the code as the module `__main__`, and returns the exit status.

    No reference to the program's objects is kept here, so that they are freed as Python ends.
    """
    module = types.ModuleType("__main__")
    sys.modules["__main__"] = module
    vars(module).update(__file__=FILE_NAME, __builtins__=builtins)
    # The code is in no file, and this entry lets a traceback show its lines all the same.
    modification_time = None  # With None, linecache never checks the entry against a file.
    linecache.cache[FILE_NAME] = (len(code), modification_time, code.splitlines(keepends=True), FILE_NAME)
    try:
        exec(compile(code, FILE_NAME, "exec"), vars(module))
    except SystemExit as exit_request:
        return _report_exit(exit_request)
    except BaseException as error:
        return _report_error(error)
    return 0


def _report_exit(exit_request: SystemExit) -> int:
    """Returns the exit status for the program's `sys.exit(...)`. As in Python, an argument of text is printed."""
    if not isinstance(exit_request.code, int | None):
        print(exit_request.code, file=sys.stderr)
        return 1
    if not exit_request.code:
        return 0
    # A status has eight bits, and exit(256) must not pass for success.
    return exit_request.code % 256 or 1


def _report_error(error: BaseException) -> int:
    """Prints the error's traceback without the sandbox's own frame, and returns the exit status."""
    program_frames = error.__traceback__.tb_next if error.__traceback__ else None
    traceback.print_exception(type(error), error, program_frames)
    return OUT_OF_MEMORY_EXIT_CODE if isinstance(error, MemoryError) else 1

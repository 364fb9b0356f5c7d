"""The warm parent. For each connection that the service hands it, it forks a supervisor.

A second descriptor may come with a connection. It links the program to another.
"""

import contextlib
import gc
import os
import pickle
import shutil
import signal
import socket
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from raylrl.sandbox import figures
from raylrl.sandbox.confinement import Confinement
from raylrl.sandbox.protocol import Answer
from raylrl.sandbox.supervisor import folder_prefix, supervise


def serve(descriptor: int, *, unconfined: bool) -> None:
    """Until the service closes its end of the socket, or dies."""
    control = socket.socket(fileno=descriptor)
    confinement, obstacle = None, None
    try:
        confinement = None if unconfined else Confinement()
    except Exception as error:  # A missing library, kernel feature or platform: each raises its own type.
        obstacle = f"{type(error).__name__}: {error}"
    figures.warm_up()
    gc.collect()
    gc.freeze()  # Or each fork's first collection would copy the whole heap.
    signal.signal(signal.SIGCHLD, _reap)
    while connections := socket.recv_fds(control, 1, 2)[1]:
        link = connections[1] if connections[1:] else None
        with socket.socket(fileno=connections[0]) as caller:
            if not os.fork():
                control.close()
                _answer(caller, link, confinement, obstacle)
        if link is not None:
            os.close(link)


def _reap(*signal_arguments: object) -> None:
    """A supervisor that was killed has left its run behind: the processes in its session, and its folder."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            supervisor, status = ended
            if not os.WIFSIGNALED(status):
                continue
            for pid in psutil.pids():
                with contextlib.suppress(OSError):
                    if os.getsid(pid) == supervisor:
                        os.kill(pid, signal.SIGKILL)
            for folder in Path(tempfile.gettempdir()).glob(f"{folder_prefix(supervisor)}*"):
                shutil.rmtree(folder, ignore_errors=True)


def _answer(caller: socket.socket, link: int | None, confinement: Confinement | None, obstacle: str | None) -> NoReturn:
    answer: Answer
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        caller.setblocking(True)
        with caller.makefile("rb") as stream:
            order = pickle.load(stream)
        try:
            answer = obstacle or supervise(order, confinement, caller, link)
        except Exception as error:
            answer = "".join(traceback.format_exception_only(error)).strip()
        caller.sendall(pickle.dumps(answer))
    finally:
        os._exit(0)

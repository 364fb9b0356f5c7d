"""The warm parent. For each connection that the service hands it, it forks a supervisor."""

import gc
import os
import pickle
import signal
import socket
import traceback
from typing import NoReturn

from raylrl.sandbox import figures
from raylrl.sandbox.confinement import Confinement
from raylrl.sandbox.protocol import Answer
from raylrl.sandbox.supervisor import supervise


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
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    while connections := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=connections[0]) as caller:
            if not os.fork():
                control.close()
                _answer(caller, confinement, obstacle)


def _answer(caller: socket.socket, confinement: Confinement | None, obstacle: str | None) -> NoReturn:
    answer: Answer
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        caller.setblocking(True)
        with caller.makefile("rb") as stream:
            order = pickle.load(stream)
        try:
            answer = obstacle or supervise(order, confinement, caller)
        except Exception as error:
            answer = "".join(traceback.format_exception_only(error)).strip()
        caller.sendall(pickle.dumps(answer))
    finally:
        os._exit(0)

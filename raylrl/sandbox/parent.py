"""The sandbox's parent: a process that has imported the libraries once, and forks a supervisor for each program.

A program is code that a model wrote. Its supervisor runs it in a further process, and watches its limits. `Confinement`
holds the rules on which files and system calls a program may use.

The "service" is the Ray actor that started this process. It asks for a run by passing a new connection over the control
socket. The forked supervisor reads a pickled `Program` from that connection, and writes the pickled result back. A
second descriptor, the "link", may come with a connection. It is a socket to another program, such as a checker that
tests this one, and becomes this program's standard input.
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
from raylrl.sandbox.protocol import ExecutionOrErrorText
from raylrl.sandbox.supervisor import program_folder_prefix, supervise

ANY_CHILD = -1


def serve(control_descriptor: int, *, unconfined: bool) -> None:
    """Forks a supervisor for each request, until the service closes its end of the control socket or dies."""
    control = socket.socket(fileno=control_descriptor)
    confinement = None
    confinement_error = None
    if not unconfined:
        try:
            confinement = Confinement()
        except Exception as error:  # A missing library, kernel feature or platform each raise a type of their own.
            confinement_error = f"{type(error).__name__}: {error}"
    figures.preload_plotting_libraries()
    gc.collect()
    gc.freeze()  # Otherwise a fork's first garbage collection would write to, and so copy, every shared page.
    signal.signal(signal.SIGCHLD, _reap_supervisors)

    while True:
        _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=2)
        if not descriptors:  # The service has closed the control socket.
            return
        link = descriptors[1] if len(descriptors) > 1 else None
        with socket.socket(fileno=descriptors[0]) as connection:
            is_child = os.fork() == 0
            if is_child:
                control.close()
                _become_supervisor(connection, link, confinement, confinement_error)
        if link is not None:
            os.close(link)


def _reap_supervisors(*signal_arguments: object) -> None:
    """Handles SIGCHLD: collects each supervisor that has ended, and cleans up after any that a signal killed."""
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while True:
            supervisor_pid, wait_status = os.waitpid(ANY_CHILD, os.WNOHANG)
            if supervisor_pid == 0:  # All the others are still running.
                return
            if os.WIFSIGNALED(wait_status):
                _clean_up_after(supervisor_pid)


def _clean_up_after(supervisor_pid: int) -> None:
    """Removes what a killed supervisor has left behind: the processes in its session, and its program's folder."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == supervisor_pid:
                os.kill(pid, signal.SIGKILL)
    for folder in Path(tempfile.gettempdir()).glob(f"{program_folder_prefix(supervisor_pid)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _become_supervisor(
    connection: socket.socket, link: int | None, confinement: Confinement | None, confinement_error: str | None
) -> NoReturn:
    """In a fresh fork: reads a program from `connection`, runs it, sends the answer, and exits.

    If confinement was wanted and is not available, the program does not run, and `confinement_error` is the answer.
    """
    answer: ExecutionOrErrorText
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The inherited handler would reap the program before we can.
        os.setsid()  # The session's id lets the parent find the program's processes, should this process be killed.
        connection.setblocking(True)
        with connection.makefile("rb") as stream:
            program = pickle.load(stream)
        if confinement_error:
            answer = confinement_error
        else:
            try:
                answer = supervise(program, confinement, connection, link)
            except Exception as error:
                answer = "".join(traceback.format_exception_only(error)).strip()
        connection.sendall(pickle.dumps(answer))
    finally:
        os._exit(0)  # A fork must never return into the parent's loop, or run the parent's exit handlers.

"""One run, watched from outside: staging, limits, the end of every process, and the result."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil

from raylrl.records import Execution, Status
from raylrl.sandbox import figures, program
from raylrl.sandbox.confinement import Confinement
from raylrl.sandbox.gate import Gate
from raylrl.sandbox.monitor import ResourceMonitor, family
from raylrl.sandbox.protocol import OUT_OF_MEMORY_EXIT, Answer, Program

CHECK_EVERY_S = 0.02
READ_BYTES = 2**20
SET_CHILD_SUBREAPER = 36
OVERRUNS: dict[int, Status] = {OUT_OF_MEMORY_EXIT: "memory", -signal.SIGXFSZ: "file_size", -signal.SIGXCPU: "timeout"}


def supervise(order: Program, confinement: Confinement | None, caller: socket.socket, link: int | None) -> Answer:
    """Call it in a process of its own. If `caller` closes, the run ends early. Standard input is `link`, or empty."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1)  # Orphans become ours, so that we can see them end.
    with tempfile.TemporaryDirectory(prefix=folder_prefix(os.getpid())) as name:
        folder = Path(name)
        for file, content in order.files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        standard_input = os.open(os.devnull, os.O_RDONLY) if link is None else link
        return _Run(order, folder, confinement, standard_input).finish(caller)


def folder_prefix(supervisor: int) -> str:
    return f"raylrl-sandbox-{supervisor}-"


class _Run:
    def __init__(self, order: Program, folder: Path, confinement: Confinement | None, standard_input: int) -> None:
        self._order, self._folder = order, folder
        self._gate: Gate | None = None
        self._usage, self._seal = ResourceMonitor(order, folder), os.urandom(figures.SEAL_BYTES)
        pipes, (self._handshake, theirs) = [os.pipe() for _ in range(3)], socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            descriptors = [standard_input, *(end for _, end in pipes), theirs.fileno()]
            program.become(order, folder, confinement, self._seal, descriptors)
        os.close(standard_input)
        theirs.close()
        for _, end in pipes:
            os.close(end)
        self._received = {start: bytearray() for start, _ in pipes}
        self._open = set(self._received)
        self._stdout, self._stderr, self._figures = self._received.values()

    def finish(self, caller: socket.socket) -> Answer:
        try:
            greeting, listeners, *_ = socket.recv_fds(self._handshake, len(program.READY), 1)
            if listeners:
                self._gate = Gate(listeners[0], self._pid, self._usage)
            overrun = self._watch(caller)
        finally:
            exit_code = self._end_all()
        while self._open and (ready := select.select(list(self._open), [], [], 0)[0]):
            self._read(ready[0])
        limit = self._order.output_kb * 1024
        stdout, stderr = (it[:limit].decode(errors="replace") for it in (self._stdout, self._stderr))
        if greeting != program.READY:  # It is sent before the program starts, which so cannot pose as our fault.
            return f"its process could not be set up: {stderr.strip()[-500:] or f'exit status {exit_code}'}"

        overrun = overrun or self._output_overrun() or self._usage.files_overrun() or OVERRUNS.get(exit_code)
        if overrun:
            return Execution(overrun, exit_code, stdout, stderr)
        pictures = [] if exit_code else figures.pictures(bytes(self._figures), self._seal)
        return Execution("error" if exit_code else "ok", exit_code, stdout, stderr, self._new_files(), pictures)

    def _watch(self, caller: socket.socket) -> Status | None:
        """Until the program's first process ends, or it overruns a limit."""
        process, started = psutil.Process(self._pid), time.monotonic()
        next_check = started + CHECK_EVERY_S
        while process.status() != psutil.STATUS_ZOMBIE:
            events = select.poll()
            for descriptor in (*self._open, caller.fileno(), *([self._gate.listener] if self._gate else [])):
                events.register(descriptor, select.POLLIN)
            for descriptor, event in events.poll(1000 * CHECK_EVERY_S if self._open else 1):
                if descriptor == caller.fileno():
                    return "timeout"
                if descriptor in self._open:
                    self._read(descriptor)
                elif self._gate and event & select.POLLIN and (overrun := self._gate.answer()):
                    return overrun
            if overrun := self._output_overrun():
                return overrun
            if time.monotonic() > started + self._order.timeout_s:
                return "timeout"
            if time.monotonic() > next_check:
                processes = [process] if self._gate and not self._gate.has_let_one_start else family()
                if overrun := self._usage.files_overrun() or self._usage.processes_overrun(processes):
                    return overrun
                next_check = time.monotonic() + CHECK_EVERY_S
        return None

    def _read(self, pipe: int) -> None:
        if chunk := os.read(pipe, READ_BYTES):
            self._received[pipe] += chunk
        else:
            self._open.remove(pipe)

    def _output_overrun(self) -> Status | None:
        is_over = len(self._stdout) + len(self._stderr) > self._order.output_kb * 1024
        return "output" if is_over or len(self._figures) > figures.MAX_BYTES else None

    def _end_all(self) -> int:
        """Returns the first process's exit code, once no process is left."""
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with contextlib.suppress(ChildProcessError):
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    for process in family():  # Unconfined, one can leave the group.
                        with contextlib.suppress(psutil.Error):
                            process.kill()
        return exit_code

    def _new_files(self) -> dict[str, bytes]:
        found = {}
        for path in (it for it in sorted(self._folder.rglob("*")) if it.is_file() and not it.is_symlink()):
            path.chmod(0o600)
            name, content = str(path.relative_to(self._folder)), path.read_bytes()
            if content != self._order.files.get(name):
                found[name] = content
        return found

"""Supervises one run of a sandboxed program, from outside its confinement.

A program is code that a model wrote, and its confinement restricts its files and system calls. The supervisor writes
the program's input files, forks the program's process, watches its limits, ends every process that is left, and decides
the result. An *overrun* is the `ExecutionStatus` of a limit that the program has exceeded, such as "memory" or
"timeout".

The program's *figures* are the Matplotlib charts that it draws. Their pixels reach the supervisor through a pipe.
"""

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

from raylrl.records import Execution, ExecutionStatus
from raylrl.sandbox import figures
from raylrl.sandbox.confinement import Confinement
from raylrl.sandbox.gate import Gate
from raylrl.sandbox.monitor import ResourceMonitor, program_processes
from raylrl.sandbox.program import READY_MESSAGE, run_program_and_exit
from raylrl.sandbox.protocol import OUT_OF_MEMORY_EXIT_CODE, ExecutionOrErrorText, Program

CHECK_EVERY_S = 0.02
POLL_WHILE_EXITING_MS = 1
READ_BYTES = 2**20
MAX_SETUP_ERROR_CHARS = 500
ANY_CHILD = -1
PR_SET_CHILD_SUBREAPER = 36  # The option of prctl that makes a process adopt its orphaned descendants.
# The exit codes that show that the kernel stopped the program at a limit. A negative code is a signal.
OVERRUN_BY_EXIT_CODE: dict[int, ExecutionStatus] = {
    OUT_OF_MEMORY_EXIT_CODE: "memory",
    -signal.SIGXFSZ: "file_size",
    -signal.SIGXCPU: "timeout",
}


def supervise(
    program: Program, confinement: Confinement | None, caller: socket.socket, link: int | None
) -> ExecutionOrErrorText:
    """Runs the program in a new folder. Returns how it ended, or a text that says why it could not start.

    Call this in a process of its own. If the `caller`'s connection closes, the run ends early. The program's standard
    input is the descriptor `link`, which is a socket to a second program, such as a checker that tests this one from
    outside its process. Without a link, the input is empty.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Adopting orphans lets us find and kill them all.
    with tempfile.TemporaryDirectory(prefix=program_folder_prefix(os.getpid())) as folder_name:
        folder = Path(folder_name)
        for relative_path, content in program.input_files.items():
            path = folder / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        standard_input = os.open(os.devnull, os.O_RDONLY) if link is None else link
        running_program = _RunningProgram(program, folder, confinement, standard_input)
        return running_program.finish(caller)


def program_folder_prefix(supervisor_pid: int) -> str:
    """Returns the prefix of a program's folder name. It lets the folder be found if the supervisor is killed."""
    return f"raylrl-sandbox-{supervisor_pid}-"


class _RunningProgram:
    """A program that is running. Creating the object starts the program, and `finish` waits for its result."""

    def __init__(self, program: Program, folder: Path, confinement: Confinement | None, standard_input: int) -> None:
        self._program = program
        self._folder = folder
        # The gate allows or refuses the "gated" system calls, which start a process, send a signal or make a folder.
        self._gate: Gate | None = None
        self._monitor = ResourceMonitor(program, folder)
        self._seal = os.urandom(figures.SEAL_BYTES)  # A secret that must come with each of the program's figures.

        stdout_reader, stdout_writer = os.pipe()
        stderr_reader, stderr_writer = os.pipe()
        figure_reader, figure_writer = os.pipe()
        writers = [stdout_writer, stderr_writer, figure_writer]
        self._handshake, handshake_for_program = socket.socketpair()

        self._pid = os.fork()
        if self._pid == 0:
            descriptors = [standard_input, *writers, handshake_for_program.fileno()]
            run_program_and_exit(program, folder, confinement, self._seal, descriptors)

        os.close(standard_input)
        handshake_for_program.close()
        for writer in writers:
            os.close(writer)
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._figure_bytes = bytearray()
        self._buffer_by_pipe = {
            stdout_reader: self._stdout,
            stderr_reader: self._stderr,
            figure_reader: self._figure_bytes,
        }
        self._open_pipes = set(self._buffer_by_pipe)

    def finish(self, caller: socket.socket) -> ExecutionOrErrorText:
        """Waits until the program ends or overruns a limit, ends all of its processes, and returns the result."""
        try:
            ready_message, listeners, _, _ = socket.recv_fds(self._handshake, bufsize=len(READY_MESSAGE), maxfds=1)
            if listeners:  # A confined process sends the descriptor on which seccomp reports its gated calls.
                self._gate = Gate(listeners[0], process_group=self._pid, monitor=self._monitor)
            overrun = self._watch(caller)
        finally:
            exit_code = self._end_all_processes()
        self._drain_pipes()
        stdout = self._stdout[: self._program.max_output_bytes].decode(errors="replace")
        stderr = self._stderr[: self._program.max_output_bytes].decode(errors="replace")

        # The message is sent before the program's code starts, so a program cannot blame its own failure on the set-up.
        if ready_message != READY_MESSAGE:
            cause = stderr.strip()[-MAX_SETUP_ERROR_CHARS:] or f"exit status {exit_code}"
            return f"its process could not be set up: {cause}"

        if overrun is None:
            overrun = self._overrun_at_exit(exit_code)
        if overrun:
            return Execution(overrun, exit_code, stdout, stderr)
        if exit_code != 0:
            return Execution("error", exit_code, stdout, stderr, files=self._new_files())
        pngs = figures.decode_as_pngs(bytes(self._figure_bytes), self._seal)
        return Execution("ok", exit_code, stdout, stderr, files=self._new_files(), figures=pngs)

    def _watch(self, caller: socket.socket) -> ExecutionStatus | None:
        """Returns None once the program's first process has ended, or sooner the status of a limit that it overruns."""
        first_process = psutil.Process(self._pid)
        started_at = time.monotonic()
        next_check_at = started_at + CHECK_EVERY_S
        while first_process.status() != psutil.STATUS_ZOMBIE:
            overrun = self._handle_events(caller)
            if overrun:
                return overrun
            if self._has_sent_too_much():
                return "output"
            if time.monotonic() > started_at + self._program.timeout_s:
                return "timeout"
            if time.monotonic() > next_check_at:
                overrun = self._usage_overrun(first_process)
                if overrun:
                    return overrun
                next_check_at = time.monotonic() + CHECK_EVERY_S
        return None

    def _handle_events(self, caller: socket.socket) -> ExecutionStatus | None:
        """Waits briefly for output or a gated call, and handles it. Returns a status if the run must end."""
        poller = select.poll()
        for pipe in self._open_pipes:
            poller.register(pipe, select.POLLIN)
        poller.register(caller.fileno(), select.POLLIN)
        if self._gate:
            poller.register(self._gate.listener, select.POLLIN)

        # Once all of its pipes have closed, the program is usually about to exit, and no event will announce that.
        timeout_ms = 1000 * CHECK_EVERY_S if self._open_pipes else POLL_WHILE_EXITING_MS
        for descriptor, event in poller.poll(timeout_ms):
            if descriptor == caller.fileno():  # The caller sends nothing more, so it has closed the connection.
                return "timeout"  # Nobody will read the result, so any status would do.
            if descriptor in self._open_pipes:
                self._read(descriptor)
            elif self._gate and event & select.POLLIN:
                overrun = self._gate.answer_one_call()  # The call may ask for a process or a folder too many.
                if overrun:
                    return overrun
        return None

    def _usage_overrun(self, first_process: psutil.Process) -> ExecutionStatus | None:
        """Returns the status of a limit on files, memory or processes that the running program overruns, or None."""
        # The program's processes are all of our descendants. Listing them is slow, and the gate knows if the program
        # has never started a second one.
        is_single_process = self._gate is not None and not self._gate.has_seen_process_start
        processes = [first_process] if is_single_process else program_processes()
        overrun = self._monitor.files_overrun()
        if overrun:
            return overrun
        return self._monitor.processes_overrun(processes)

    def _overrun_at_exit(self, exit_code: int) -> ExecutionStatus | None:
        """Returns the status of a limit that the program overran between the last check and its exit, or None."""
        if self._has_sent_too_much():
            return "output"
        overrun = self._monitor.files_overrun()
        if overrun:
            return overrun
        return OVERRUN_BY_EXIT_CODE.get(exit_code)

    def _has_sent_too_much(self) -> bool:
        printed_bytes = len(self._stdout) + len(self._stderr)
        if printed_bytes > self._program.max_output_bytes:
            return True
        return len(self._figure_bytes) > figures.MAX_PIXEL_STREAM_BYTES

    def _read(self, pipe: int) -> None:
        """Adds what a readable pipe holds to its buffer, or notes that the pipe has closed."""
        chunk = os.read(pipe, READ_BYTES)
        if chunk:
            self._buffer_by_pipe[pipe] += chunk
        else:
            self._open_pipes.remove(pipe)

    def _drain_pipes(self) -> None:
        """Reads all that the pipes still hold, without waiting for more."""
        while self._open_pipes:
            readable_pipes, _, _ = select.select(list(self._open_pipes), [], [], 0)  # The timeout is 0.
            if not readable_pipes:
                return
            self._read(readable_pipes[0])

    def _end_all_processes(self) -> int:
        """Kills the program's processes. Returns the first process's exit code, once no process is left."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, signal.SIGKILL)  # The first process may not have started its own group yet.
        _, wait_status = os.waitpid(self._pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)

        with contextlib.suppress(ChildProcessError):  # This ends the loop, when no child is left.
            while True:
                ended_pid, _ = os.waitpid(ANY_CHILD, os.WNOHANG)
                if ended_pid == 0:  # Some are still running. An unconfined process can leave the group.
                    for process in program_processes():
                        with contextlib.suppress(psutil.Error):
                            process.kill()
        return exit_code

    def _new_files(self) -> dict[str, bytes]:
        """Returns the content of each plain file that the program wrote or changed, by relative path."""
        new_files = {}
        for path in sorted(self._folder.rglob("*")):
            if not path.is_file() or path.is_symlink():
                continue
            path.chmod(0o600)  # The program may have created the file as unreadable.
            relative_path = str(path.relative_to(self._folder))
            content = path.read_bytes()
            if content != self._program.input_files.get(relative_path):
                new_files[relative_path] = content
        return new_files

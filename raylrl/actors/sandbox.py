"""The service that runs the programs which a model has written, each confined in a process of its own.

The service starts one parent process (`raylrl.sandbox.parent`), which imports the large libraries once and then forks
for each program. For each program the service makes a pair of sockets, and passes one end to the parent over a control
socket. The service writes the program to the end that it keeps, and reads the result from there.

A *confined* program can reach neither the user's files nor the network.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from contextlib import nullcontext

from raylrl.config.settings import Settings
from raylrl.errors import RunError, SandboxFailure, UsageError
from raylrl.imports import require_extra
from raylrl.models.files import cache_folder
from raylrl.records import Execution
from raylrl.sandbox.protocol import SANDBOX_MODULES, ExecutionOrErrorText, Program

ProgramSource = tuple[str, dict[str, bytes]]
"""A program's code, and the contents of the files that it finds in its folder, by name."""

# The time allowed beyond a program's own timeout: for the parent's imports, writing the input files, and cleaning up.
EXTRA_TIME_S = 120
# The code that the parent runs with `python -c`. Its arguments are the control socket's descriptor, the setting
# sandbox.unconfined, and then the entries of this process's `sys.path`, which replace the parent's own.
LAUNCH = (
    "import sys; descriptor, unconfined, *sys.path[:] = sys.argv[1:]; from raylrl.sandbox.parent import serve; "
    "serve(int(descriptor), unconfined=unconfined == 'True')"
)
TRIAL_PROGRAM = "import matplotlib.pyplot as plt; plt.plot([0, 1])"
NO_ANSWER_CAUSE = "its process gave no answer"
# The parent gets only these variables and `INHERITED_VARIABLES`, so that no program can read the user's credentials.
PROGRAM_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "MPLBACKEND": "Agg",
    "PYTHONHASHSEED": "0",
    # These keep libraries from starting threads, which are unsafe in a process that forks, and from reserving address
    # space, which counts against a program's memory limit.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "TMPDIR")


class SandboxService:
    """Runs up to `sandbox.concurrency` programs at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.sandbox
        self._slots = asyncio.Semaphore(self._settings.concurrency)

    async def start(self) -> None:
        """Starts the parent, and runs a trial program that draws a chart.

        It raises if this machine cannot confine a program, or if the trial fails. Otherwise every reply's program would
        fail too, and the policy would be blamed for a fault of ours.
        """
        require_extra("sandbox", SANDBOX_MODULES, needed_by="The sandbox")
        self._launch_parent()
        answer = await self._send_program(TRIAL_PROGRAM, files={}, timeout_s=EXTRA_TIME_S)
        if isinstance(answer, Execution) and answer.figures:  # These are PNGs of the charts that it drew.
            return

        self.close()
        if isinstance(answer, Execution):
            raise UsageError(
                f"The sandbox cannot draw a trial chart, which ended with status {answer.status}. "
                f"Check the sandbox.* limits.\n{answer.stderr}"
            )
        cause = answer or NO_ANSWER_CAUSE
        if self._settings.unconfined:
            raise RunError(f"The sandbox cannot run a program: {cause}.")
        raise UsageError(
            f"The sandbox cannot confine a program here: {cause}. It needs Linux 5.13 or later with Landlock, and "
            "libseccomp. To run a model's code with your own files and network in reach, set sandbox.unconfined=true."
        )

    async def run(self, code: str, files: dict[str, bytes]) -> Execution:
        """Runs one program, and returns how it ended and what it produced."""
        (execution,) = await self.run_together([(code, files)])
        return execution

    async def run_together(self, programs: list[ProgramSource]) -> list[Execution]:
        """Runs one program, or two that are linked by a socket, and returns the result of each.

        A link lets a checker test a model's program from outside that program's process.

        Two linked programs count as one against `sandbox.concurrency`. Otherwise programs could take up all the slots
        while their partners wait for one, and none could finish.
        """
        async with self._slots:
            parent = self._parent
            answers = await self._send_programs(programs)
            if None in answers:  # The parent has died or hung, so the programs get one more try with a new one.
                if parent is self._parent:  # Otherwise another call has replaced it already.
                    parent.kill()
                    self.close()
                    self._launch_parent()
                answers = await self._send_programs(programs)

        executions = []
        for answer in answers:
            if not isinstance(answer, Execution):
                raise SandboxFailure(f"the sandbox could not run the program: {answer or NO_ANSWER_CAUSE}")
            executions.append(answer)
        return executions

    def close(self) -> None:
        """Ends the parent, which exits when the control socket closes, as it also does if this process dies."""
        self._control.close()
        self._parent.wait()

    def _launch_parent(self) -> None:
        self._control, end_for_parent = socket.socketpair()
        environment = dict(PROGRAM_ENVIRONMENT)
        for name in INHERITED_VARIABLES:
            if name in os.environ:
                environment[name] = os.environ[name]
        environment["MPLCONFIGDIR"] = str(cache_folder("matplotlib"))
        # Unlike `Path.resolve`, `abspath` does not follow symbolic links.
        import_path = [os.path.abspath(folder) for folder in sys.path]  # noqa: PTH100
        arguments = [str(end_for_parent.fileno()), str(self._settings.unconfined), *import_path]
        with end_for_parent:
            self._parent = subprocess.Popen(
                [sys.executable, "-B", "-c", LAUNCH, *arguments],  # With -B, Python writes no .pyc files.
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                pass_fds=[end_for_parent.fileno()],
                start_new_session=True,  # Ctrl-C must reach only the driver, which then ends its actors in order.
            )

    async def _send_programs(self, programs: list[ProgramSource]) -> list[ExecutionOrErrorText | None]:
        """Has the parent run one program, or two at once that each get one end of a pair of sockets."""
        timeout_s = self._settings.timeout_s
        if len(programs) == 1:
            code, files = programs[0]
            return [await self._send_program(code, files, timeout_s)]

        first_code, first_files = programs[0]
        second_code, second_files = programs[1]
        first_end, second_end = socket.socketpair()
        with first_end, second_end:
            first_answer = self._send_program(first_code, first_files, timeout_s, link=first_end)
            second_answer = self._send_program(second_code, second_files, timeout_s, link=second_end)
            return list(await asyncio.gather(first_answer, second_answer))

    async def _send_program(
        self, code: str, files: dict[str, bytes], timeout_s: float, link: socket.socket | None = None
    ) -> ExecutionOrErrorText | None:
        """Has the parent run a program. Returns its `Execution`, a text on why it could not run, or None.

        None means that the parent has died or hung. `link` is the program's socket to another program. Our copy of it
        is closed once it has been passed on, so that the other program sees the socket close when this program ends.
        """
        parent = self._parent
        program = Program(
            code,
            files,
            timeout_s,
            max_memory_mb=self._settings.memory_mb,
            max_output_kb=self._settings.output_kb,
            max_written_mb=self._settings.files_mb,
            max_extra_processes=self._settings.processes,
        )
        our_end, end_for_parent = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=our_end)
        try:
            with end_for_parent, link or nullcontext():
                descriptors = [end_for_parent.fileno()]
                if link:
                    descriptors.append(link.fileno())
                socket.send_fds(self._control, [b"."], descriptors)  # Descriptors travel only with at least one byte.
            writer.write(pickle.dumps(program))
            async with asyncio.timeout(timeout_s + EXTRA_TIME_S):
                answer: ExecutionOrErrorText = pickle.loads(await reader.read())
            return answer
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            has_parent_exited = parent.poll() is not None
            if has_parent_exited or isinstance(error, TimeoutError | BrokenPipeError):
                return None
            return f"{NO_ANSWER_CAUSE} ({type(error).__name__})"
        finally:
            writer.close()

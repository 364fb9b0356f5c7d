"""Hosts a sandbox: a warm parent process, which forks for each program."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from contextlib import nullcontext

from raylrl.config.section import Pooled
from raylrl.config.settings import Settings
from raylrl.errors import RunError, SandboxFailure, UsageError
from raylrl.imports import require_extra
from raylrl.models.files import cache_folder
from raylrl.records import Execution
from raylrl.sandbox.protocol import SANDBOX_MODULES, Answer, Program

SPARE_S = 120  # Beyond a program's own limit: for the parent's imports, staging and clean-up.
LAUNCH = (
    "import sys; descriptor, unconfined, *sys.path[:] = sys.argv[1:]; from raylrl.sandbox.parent import serve; "
    "serve(int(descriptor), unconfined=unconfined == 'True')"
)
TRIAL = "import matplotlib.pyplot as plt; plt.plot([0, 1])"
NO_ANSWER = "its process gave no answer"
ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "MPLBACKEND": "Agg",
    "PYTHONHASHSEED": "0",
    # The parent must have no threads when it forks, and reserved address space counts as memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class SandboxService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings.sandbox
        self._slots = asyncio.Semaphore(self._settings.concurrency)

    async def start(self) -> None:
        """Refuses a machine that cannot confine a program, or where every reply would be blamed for our fault."""
        require_extra("sandbox", SANDBOX_MODULES, "The sandbox")
        self._launch()
        answer = await self._ask(TRIAL, {}, timeout_s=SPARE_S) or NO_ANSWER
        if isinstance(answer, Execution) and answer.figures:
            return
        self.close()
        if isinstance(answer, Execution):
            raise UsageError(
                f"The sandbox cannot draw a trial chart, which ended with status {answer.status}. "
                f"Check the sandbox.* limits.\n{answer.stderr}"
            )
        if self._settings.unconfined:
            raise RunError(f"The sandbox cannot run a program: {answer}.")
        raise UsageError(
            f"The sandbox cannot confine a program here: {answer}. It needs Linux 5.13 or later with Landlock, and "
            "libseccomp. To run a model's code with your own files and network in reach, set sandbox.unconfined=true."
        )

    async def run(self, code: str, files: dict[str, bytes]) -> Execution:
        (execution,) = await self.run_together([(code, files)])
        return execution

    async def run_together(self, programs: list[tuple[str, dict[str, bytes]]]) -> list[Execution]:
        """One program, or two that are linked. Two share a slot, since each would otherwise wait for the other's."""
        async with self._slots:
            parent = self._parent
            answers = await self._ask_together(programs)
            if None in answers:
                if parent is self._parent:
                    parent.kill()
                    self.close()
                    self._launch()
                answers = await self._ask_together(programs)
        executions = []
        for answer in answers:
            if not isinstance(answer, Execution):
                raise SandboxFailure(f"the sandbox could not run the program: {answer or NO_ANSWER}")
            executions.append(answer)
        return executions

    async def _ask_together(self, programs: list[tuple[str, dict[str, bytes]]]) -> list[Answer | None]:
        timeout_s = self._settings.timeout_s
        if len(programs) == 1:
            return [await self._ask(*programs[0], timeout_s)]
        one_end, other_end = socket.socketpair()
        with one_end, other_end:
            first = self._ask(*programs[0], timeout_s, one_end)
            second = self._ask(*programs[1], timeout_s, other_end)
            return list(await asyncio.gather(first, second))

    def close(self) -> None:
        """The parent ends when its socket closes, as it does if this process dies."""
        self._control.close()
        self._parent.wait()

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
        arguments = str(theirs.fileno()), str(self._settings.unconfined), *map(os.path.abspath, sys.path)
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-B", "-c", LAUNCH, *arguments],
                env=ENVIRONMENT | inherited | {"MPLCONFIGDIR": str(cache_folder("matplotlib"))},
                cwd="/",
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver, which then ends us in order.
            )

    async def _ask(
        self, code: str, files: dict[str, bytes], timeout_s: float, link: socket.socket | None = None
    ) -> Answer | None:
        """None if the parent has died or hung. It closes `link`, so that the other end sees the program end."""
        parent = self._parent
        limits = self._settings.model_dump(exclude={*Pooled.model_fields, "concurrency", "timeout_s"})
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            with theirs, link or nullcontext():
                socket.send_fds(self._control, [b"."], [end.fileno() for end in (theirs, link) if end])
            writer.write(pickle.dumps(Program(code, files, timeout_s, **limits)))
            async with asyncio.timeout(timeout_s + SPARE_S):
                answer: Answer = pickle.loads(await reader.read())
            return answer
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if isinstance(error, TimeoutError | BrokenPipeError) or parent.poll() is not None:
                return None
            return f"{NO_ANSWER} ({type(error).__name__})"
        finally:
            writer.close()

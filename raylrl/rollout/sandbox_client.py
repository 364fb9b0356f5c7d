"""`ctx.sandbox`: a task's access to the sandbox, which runs a model's Python programs in confinement."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from raylrl.errors import SandboxFailure
from raylrl.records import Execution
from raylrl.rollout.episode import EpisodeState
from raylrl.tasks.api import SandboxProgram
from raylrl.tasks.roles import SANDBOX_ROLE_NAME

if TYPE_CHECKING:
    from raylrl.actors.sandbox import SandboxService

MAX_SHOWN_CHARS = 2000  # The most of a program's output that the `python` tool shows to a model.


@dataclass(frozen=True)
class SandboxClient:
    """Implements `raylrl.tasks.api.Sandbox`. Each method sends one request to a replica of the sandbox."""

    episode: EpisodeState
    """The task's run on one row. Its `pool_stub` returns a proxy whose methods are remote calls to a replica."""

    async def run(self, code: str, files: Mapping[str, str | bytes | Path] | None = None) -> Execution:
        """Runs Python code in a folder that holds only `files`, and returns how it ended and what it wrote.

        `files` maps each relative path to its content, or to a `Path` to read it from. Raises `SandboxFailure` if the
        program cannot be run through no fault of its own.
        """
        file_contents = await _read_files(files or {})
        sandbox: SandboxService = self.episode.pool_stub(SANDBOX_ROLE_NAME)
        return await sandbox.run(code, file_contents)

    async def run_linked(self, first: SandboxProgram, second: SandboxProgram) -> list[Execution]:
        """Runs two programs at once, each given as (code, files), and returns how each ended.

        Each has a sandbox of its own. Their standard inputs are the two ends of one socket.
        """
        programs = []
        for code, files in (first, second):
            programs.append((code, await _read_files(files)))
        sandbox: SandboxService = self.episode.pool_stub(SANDBOX_ROLE_NAME)
        return await sandbox.run_together(programs)

    # A task can give this method to a model as a tool. The model reads its name, parameter and docstring in the prompt.
    async def python(self, code: str) -> str:
        """Runs a Python program from scratch, and returns what it prints."""
        result = await self.run(code)
        output = result.stdout + result.stderr
        if len(output) > MAX_SHOWN_CHARS:
            output = f"[the start is cut]\n{output[-MAX_SHOWN_CHARS:]}"
        if result.status not in ("ok", "error"):  # Any other status names the limit that ended the program.
            return f"{output}\nThe program overran a limit: {result.status}.".lstrip()
        if not output:
            return f"The program printed nothing, and ended with status {result.exit_code}."
        return output


async def _read_files(files: Mapping[str, str | bytes | Path]) -> dict[str, bytes]:
    """Returns each file's bytes by its path. Raises `SandboxFailure` if a path leads out of the program's folder."""
    contents = {}
    for name, file in files.items():
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts:
            raise SandboxFailure(f"the file {name!r} would lie outside the program's folder")
        contents[str(path)] = await _bytes_of(file)
    return contents


async def _bytes_of(file: str | bytes | Path) -> bytes:
    """Returns a file's content, which is given as text, as bytes, or as a path to read."""
    if isinstance(file, str):
        return file.encode()
    if not isinstance(file, Path):
        return file
    try:
        return await asyncio.to_thread(file.read_bytes)
    except OSError as error:
        raise SandboxFailure(f"the program's file {file} cannot be read: {error.strerror}") from None

"""The sandbox, as a task's context offers it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from raylrl.cluster.claims import SANDBOX
from raylrl.errors import SandboxFailure
from raylrl.records import Execution
from raylrl.rollout.route import Route

MAX_SHOWN_CHARS = 2000


@dataclass(frozen=True)
class RoutedSandbox:
    route: Route

    async def run(self, code: str, files: Mapping[str, str | bytes | Path] | None = None) -> Execution:
        staged = {_checked_name(name): await _content(it) for name, it in (files or {}).items()}
        result: Execution = await self.route(SANDBOX, "run", (code, staged), 1)
        return result

    async def python(self, code: str) -> str:
        """Runs a Python program from scratch, and returns what it prints."""
        result = await self.run(code)
        text = result.stdout + result.stderr
        text = text if len(text) <= MAX_SHOWN_CHARS else f"[the start is cut]\n{text[-MAX_SHOWN_CHARS:]}"
        if result.status not in ("ok", "error"):
            return f"{text}\nThe program overran a limit: {result.status}.".lstrip()
        return text or f"The program printed nothing, and ended with status {result.exit_code}."


def _checked_name(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise SandboxFailure(f"the file {name!r} would lie outside the program's folder")
    return str(path)


async def _content(file: str | bytes | Path) -> bytes:
    if not isinstance(file, Path):
        return file.encode() if isinstance(file, str) else file
    try:
        return await asyncio.to_thread(file.read_bytes)
    except OSError as error:
        raise SandboxFailure(f"the program's file {file} cannot be read: {error.strerror}") from None

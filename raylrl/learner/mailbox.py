"""Carries the driver's commands to a Ray Train group's workers, and their answers back."""

import asyncio
from typing import Any

import ray

from raylrl.errors import ChannelBroken, StorageError

Command = tuple[str, tuple[Any, ...]]
RECOVERABLE = (ChannelBroken, StorageError)  # After these, no rank is left waiting for another.


@ray.remote(num_cpus=0)
class Mailbox:
    """One command at a time. The first answer from each worker says that it is ready."""

    def __init__(self, workers: int) -> None:
        self._commands: list[asyncio.Queue[Command]] = [asyncio.Queue() for _ in range(workers)]
        self._answers: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._outcomes: asyncio.Queue[Any] = asyncio.Queue()
        self._workers: dict[Any, str] = {}
        self._all_registered = asyncio.Event()

    async def register(self, handle: Any, node: str) -> None:
        self._workers[handle] = node
        if len(self._workers) == len(self._commands):
            self._all_registered.set()

    async def registered(self) -> dict[Any, str]:
        """The workers' actors, and their nodes."""
        await self._all_registered.wait()
        return self._workers

    async def handles(self) -> list[Any]:
        """The workers' actors, so that the driver can end a group that is busy or hung."""
        return list(self._workers)

    async def exchange(self, rank: int, answer: Any) -> Command:
        """A worker gives its answer, and waits for the next command."""
        self._answers.put_nowait((rank, answer))
        return await self._commands[rank].get()

    async def send(self, command: Command) -> None:
        for queue in self._commands:
            queue.put_nowait(command)

    async def answer(self) -> Any:
        """Rank 0's answer, once all have answered; or the first error, at once, as the others may be stuck."""
        answers: dict[int, Any] = {}
        while len(answers) < len(self._commands):
            rank, answer = await self._answers.get()
            if isinstance(answer, Exception) and not isinstance(answer, RECOVERABLE):
                return answer
            answers[rank] = answer
        return next((it for it in answers.values() if isinstance(it, Exception)), answers[0])

    async def post_outcome(self, outcome: Any) -> None:
        """A worker reports the result of a command that went on in the background, such as writing a checkpoint."""
        self._outcomes.put_nowait(outcome)

    async def outcomes(self) -> list[Any]:
        return [await self._outcomes.get() for _ in self._commands]

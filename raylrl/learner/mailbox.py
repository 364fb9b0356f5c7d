"""Carries the driver's commands to a Ray Train group's workers, and their answers back."""

import asyncio
from typing import Any

import ray

Command = tuple[str, tuple[Any, ...]]


@ray.remote(num_cpus=0)
class Mailbox:
    """One command at a time. The first answer from each worker says that it is ready."""

    def __init__(self, workers: int) -> None:
        self._commands: list[asyncio.Queue[Command]] = [asyncio.Queue() for _ in range(workers)]
        self._answers: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._handles: list[Any] = []
        self._all_enrolled = asyncio.Event()

    async def enrol(self, handle: Any) -> None:
        self._handles.append(handle)
        if len(self._handles) == len(self._commands):
            self._all_enrolled.set()

    async def enrolled(self) -> None:
        await self._all_enrolled.wait()

    async def handles(self) -> list[Any]:
        """The workers' actors, so that the driver can end a group that is busy or hung."""
        return self._handles

    async def exchange(self, rank: int, answer: Any) -> Command:
        """A worker hands in its answer, and waits for the next command."""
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
            if isinstance(answer, Exception):
                return answer
            answers[rank] = answer
        return answers[0]

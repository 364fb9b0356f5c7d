"""Carries the driver's commands to the workers of a Ray Train group, and carries their answers back.

Ray Train runs one function on each worker, and offers no way to call into it. So that function loops: it leaves its
last answer in the mailbox, and waits there for the next command. A worker's *rank* is its number in the group.
"""

import asyncio
from typing import Any

import ray

from raylrl.errors import ChannelBroken, StorageError

Command = tuple[str, tuple[Any, ...]]
"""The name of a method for each worker to call, and its arguments."""

RECOVERABLE_ERRORS = (ChannelBroken, StorageError)
"""The errors after which no worker is left waiting for another, so that the group can take further commands.

`ChannelBroken` means that sending weights to an engine broke off. `StorageError` means that a read or a write failed.
"""


@ray.remote(num_cpus=0)
class Mailbox:
    """A Ray actor that passes on one command at a time. Each worker's first answer says that it is ready."""

    def __init__(self, workers: int) -> None:
        self._worker_count = workers
        self._commands_by_rank: list[asyncio.Queue[Command]] = [asyncio.Queue() for _ in range(workers)]
        self._answers: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._background_outcomes: asyncio.Queue[Any] = asyncio.Queue()
        self._node_by_worker: dict[Any, str] = {}
        self._all_registered = asyncio.Event()

    # What the workers call.

    async def register(self, handle: Any, node: str) -> None:
        """Records a worker's actor handle, and the id of the node that it runs on."""
        self._node_by_worker[handle] = node
        if len(self._node_by_worker) == self._worker_count:
            self._all_registered.set()

    async def answer_and_wait_for_command(self, rank: int, answer: Any) -> Command:
        """Takes a worker's answer to the last command, then waits for the next command and returns it."""
        self._answers.put_nowait((rank, answer))
        return await self._commands_by_rank[rank].get()

    async def post_outcome(self, outcome: Any) -> None:
        """Takes a worker's result of a command that went on in the background, such as writing a checkpoint."""
        self._background_outcomes.put_nowait(outcome)

    # What the driver calls.

    async def wait_for_workers(self) -> dict[Any, str]:
        """Waits until every worker has registered, and returns each worker's node by its actor handle."""
        await self._all_registered.wait()
        return self._node_by_worker

    async def registered_workers(self) -> list[Any]:
        """Returns the actors that have registered so far, so that the driver can end a group that is busy or hung."""
        return list(self._node_by_worker)

    async def send(self, command: Command) -> None:
        """Gives the command to every worker."""
        for commands in self._commands_by_rank:
            commands.put_nowait(command)

    async def wait_for_answer(self) -> Any:
        """Returns rank 0's answer once all workers have answered. If a worker answered with an error, returns that.

        An error that is not recoverable is returned at once, because the other workers may be stuck waiting.
        """
        answers_by_rank: dict[int, Any] = {}
        while len(answers_by_rank) < self._worker_count:
            rank, answer = await self._answers.get()
            if isinstance(answer, Exception) and not isinstance(answer, RECOVERABLE_ERRORS):
                return answer
            answers_by_rank[rank] = answer
        for answer in answers_by_rank.values():
            if isinstance(answer, Exception):
                return answer
        return answers_by_rank[0]

    async def wait_for_background_outcomes(self) -> list[Any]:
        """Waits for every worker's result of a background command, and returns them in the order that they came."""
        return [await self._background_outcomes.get() for _ in range(self._worker_count)]

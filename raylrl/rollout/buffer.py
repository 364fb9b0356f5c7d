"""Episodes between sampling and learning. The buffer alone owns the staleness bound.

The rows of step s start once step s - 1 - staleness is done and its weights, if due, are on the engines. So a reply
lags the learner by at most staleness + sync.every - 1 steps. The learner waits for the slowest episode of its step:
dropping late ones would favour short replies. With staleness=0, this is synchronous training.

In lockstep, the learner also waits for the later steps' episodes, so that no reply depends on when new weights came.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Self

from raylrl.data.items import Item
from raylrl.records import Episode
from raylrl.waiting import all_of


class Buffer:
    """A context manager. `batches` gives each step's rows, and is read only as far as the bound admits."""

    def __init__(
        self,
        batches: Iterable[list[Item]],
        rollout: Callable[[Item, str], Awaitable[list[Episode]]],
        staleness: int,
        *,
        done: int = 0,
        in_lockstep: bool = False,
    ) -> None:
        self._batches, self._in_lockstep = enumerate(batches, done + 1), in_lockstep
        self._rollout = rollout
        self._staleness = staleness
        self._admitted: deque[asyncio.Task[list[Episode]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for task in self._admitted:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as seen. The run is already ending, for this cause or another.

    async def take(self) -> list[Episode]:
        """The next step's episodes. Calling it says that all earlier steps are done."""
        while len(self._admitted) <= self._staleness and (batch := next(self._batches, None)):
            self._admitted.append(asyncio.create_task(self._roll_out(*batch)))
        if self._in_lockstep:
            await all_of(self._admitted)
        return await self._admitted.popleft()

    async def _roll_out(self, step: int, items: list[Item]) -> list[Episode]:
        places = await all_of(self._rollout(item, f"{step}-{index}") for index, item in enumerate(items))
        return [episode for place in places for episode in place]

"""Colocation: roles take turns on the same GPUs. One is awake, and the rest have moved their tensors to the host.

    a learner   has its turn for each command that it is given
    a pool      has it while it loads, and while the oldest step's episodes wait for it

So the RL loop is the same with and without turns, and a task may call its models in any order.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol


class Sleeper(Protocol):
    """Either call does nothing if the role is in that state already, or has stopped."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


class Turns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._holder: Sleeper | None = None
        self._resident: list[Sleeper] = []  # Those that may have something on the GPUs.
        self._switch: asyncio.Task[None] | None = None
        self._offer: asyncio.Task[None] | None = None
        self._reservations = 0

    @asynccontextmanager
    async def of(self, role: Sleeper) -> AsyncIterator[None]:
        """Within this, `role` is awake. It stays so afterwards, until another needs the GPUs."""
        async with self._lock:
            if self._switch:  # Its caller may have been cancelled. If it failed, so does every later turn.
                await asyncio.shield(self._switch)
            if role is not self._holder:
                self._switch = asyncio.create_task(self._switch_to(role))
                await asyncio.shield(self._switch)
            yield

    def begin_handover(self, role: Sleeper) -> None:
        """Call it within a turn, before the holder and `role` each go half to sleep, to pass weights between them."""
        self._holder = None
        self._resident.append(role)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Around several turns in a row. Waiting episodes get none in between, as each switch takes seconds."""
        self._reservations += 1
        try:
            yield
        finally:
            self._reservations -= 1

    def offer(self, oldest_steps: Mapping[Sleeper, int]) -> None:
        """Given the oldest step that waits for each pool, wakes the pool that training needs first. Returns at once."""
        if self._offer and self._offer.done():
            self._offer.result()
        if not oldest_steps or self._reservations or self._lock.locked() or (self._offer and not self._offer.done()):
            return
        role = min(oldest_steps, key=lambda it: (oldest_steps[it], it is not self._holder))
        if role is not self._holder:
            self._offer = asyncio.create_task(self._give_to(role))

    async def can_go_on(self) -> bool:
        """Waits for any switch in progress. After one that failed, nobody knows who is on the GPUs."""
        return not any(await asyncio.gather(*filter(None, (self._offer, self._switch)), return_exceptions=True))

    def stop(self) -> None:
        for task in filter(None, (self._offer, self._switch)):
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as seen.

    async def _give_to(self, role: Sleeper) -> None:
        async with self.of(role):
            pass

    async def _switch_to(self, role: Sleeper) -> None:
        self._holder = None
        for other in (it for it in self._resident if it is not role):
            await other.sleep()
        self._resident = [role]
        await role.wake()
        self._holder = role

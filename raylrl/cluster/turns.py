"""Colocation: roles take turns on the same GPUs. One is awake, and the others have moved their tensors to the host.

A role here is a learner, or a pool (the replicas of one model's engine or scorer):

    a learner   has its turn for each command that it is given
    a pool      has its turn while it loads, and while the episodes of the oldest step are waiting for it

There is no fixed schedule: a role gets its turn when it is asked to work. So the RL loop is the same with and without
colocation, and a task may call its models in any order.

A "switch" puts the awake role to sleep and wakes the next. In a "handover", a learner and its engines both have their
weights on the GPUs, so that the weights can be copied. An "offer" gives idle GPUs to a pool that episodes wait for.
An "episode" is the task's rollout for one row of a training step.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol


class TurnTaker(Protocol):
    """A role that takes turns. Either method does nothing if the role is in that state already, or has stopped."""

    async def sleep(self) -> None:
        """Moves the role's tensors off the GPUs."""

    async def wake(self) -> None:
        """Moves the role's tensors back onto the GPUs."""


class Turns:
    """Keeps track of whose turn it is, and switches from one role to the next. It lives on the driver."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()  # A role holds it for the length of its turn.
        self._awake_role: TurnTaker | None = None  # None during a switch or a handover.
        self._roles_on_gpus: list[TurnTaker] = []  # The roles that may have something on the GPUs.
        self._last_switch: asyncio.Task[None] | None = None
        self._last_offer: asyncio.Task[None] | None = None
        self._open_suspensions = 0  # How many blocks that suspend offers are open.

    @asynccontextmanager
    async def turn_of(self, role: TurnTaker) -> AsyncIterator[None]:
        """Gives `role` its turn: within the block it is awake. It stays awake until another role needs the GPUs."""
        async with self._lock:
            # A switch is shielded, so it may still be going on after its caller was cancelled. If it has failed, nobody
            # knows who is on the GPUs, and awaiting it makes every later turn fail too.
            if self._last_switch:
                await asyncio.shield(self._last_switch)
            if role is not self._awake_role:
                self._last_switch = asyncio.create_task(self._switch_to(role))
                await asyncio.shield(self._last_switch)
            yield

    def begin_handover(self, role: TurnTaker) -> None:
        """Notes that the awake role and `role` will both be half awake, so that weights can pass between them.

        Call it within a turn. Whichever role has the next turn is then woken in full, and the other is put to sleep.
        """
        self._awake_role = None
        self._roles_on_gpus.append(role)

    @contextmanager
    def suspending_pool_wakeups(self) -> Iterator[None]:
        """Makes `offer` do nothing within the block, which should hold several turns in a row.

        Otherwise a pool could get the GPUs between two of those turns, and each switch takes seconds.
        """
        self._open_suspensions += 1
        try:
            yield
        finally:
            self._open_suspensions -= 1

    def offer(self, oldest_steps: Mapping[TurnTaker, int]) -> None:
        """If the GPUs are free, begins to wake the pool that training needs first. Returns at once.

        `oldest_steps` has each pool that episodes are waiting for, with the oldest training step among those episodes.
        """
        if self._last_offer:
            if not self._last_offer.done():
                return
            self._last_offer.result()  # This raises if that switch failed.
        if not oldest_steps or self._open_suspensions or self._lock.locked():
            return

        oldest_step = min(oldest_steps.values())
        most_needed = [pool for pool, step in oldest_steps.items() if step == oldest_step]
        if self._awake_role not in most_needed:
            self._last_offer = asyncio.create_task(self._give_turn_to(most_needed[0]))

    async def have_switches_succeeded(self) -> bool:
        """Waits for any switch in progress, and returns False if one has failed."""
        outcomes = await asyncio.gather(*self._tasks(), return_exceptions=True)
        return not any(isinstance(outcome, BaseException) for outcome in outcomes)

    def stop(self) -> None:
        """Cancels any switch in progress."""
        for task in self._tasks():
            if not task.done():
                task.cancel()
            elif not task.cancelled():
                task.exception()  # asyncio would log an exception that nobody has looked at.

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in (self._last_offer, self._last_switch) if task is not None]

    async def _give_turn_to(self, role: TurnTaker) -> None:
        async with self.turn_of(role):
            pass  # The role stays awake after its turn.

    async def _switch_to(self, role: TurnTaker) -> None:
        self._awake_role = None
        for other_role in self._roles_on_gpus:
            if other_role is not role:
                await other_role.sleep()
        self._roles_on_gpus = [role]
        await role.wake()
        self._awake_role = role

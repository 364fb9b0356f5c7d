"""How an engine or a scorer gives up its memory while another role has its GPU."""

import asyncio
import time
from abc import ABC, abstractmethod

from raylrl.errors import RunError


class Sleeping(ABC):
    """It wakes in two parts, weights first, so that new ones can be loaded while the learner still has its own."""

    def __init__(self) -> None:
        self._has_weights, self._awake = True, asyncio.Event()
        self._awake.set()

    def progress(self) -> float | None:
        """The value changes all the while that it sleeps, as waiting for a turn is no hang."""
        return None if self._has_weights else time.monotonic()

    async def sleep(self) -> None:
        """New requests wait from here until it is wholly awake."""
        self._awake.clear()
        if self._has_weights:
            await self._release()
            self._has_weights = False

    async def wake(self, only_weights: bool = False) -> None:
        if not self._has_weights:
            await self._restore_weights()
            self._has_weights = True
        if not (only_weights or self._awake.is_set()):
            await self._resume()
            self._awake.set()

    async def _until_awake(self) -> None:
        while not self._awake.is_set():
            await self._awake.wait()

    def _check_turn(self, work: str, *, only_weights: bool = False) -> None:
        """On a GPU this would be a crash, and on a CPU it might pass unseen."""
        if not (self._has_weights if only_weights else self._awake.is_set()):
            raise RunError(f"A role that is asleep was asked to {work}.")

    @abstractmethod
    async def _release(self) -> None:
        """Moves the weights off the device, and drops any cache. Unfinished replies keep their tokens."""

    @abstractmethod
    async def _restore_weights(self) -> None:
        """Moves the weights back onto the device, without the cache, so that a sync can write to them."""

    @abstractmethod
    async def _resume(self) -> None:
        """Makes its cache again. Unfinished replies go on from their tokens."""

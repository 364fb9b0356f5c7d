"""How an engine or a scorer sleeps: it moves its tensors off its GPU while another role has its turn there."""

import asyncio
import time
from abc import ABC, abstractmethod

from raylrl.errors import RunError


class Sleeping(ABC):
    """The base class of a service that can sleep.

    It wakes in two steps, first its weights and then its cache. Between the two it can be given new weights by a
    learner that still has its own on the same GPU.
    """

    def __init__(self) -> None:
        self._has_weights = True  # Whether the weights are on the device.
        self._awake = asyncio.Event()  # It is set only while the weights and the cache are both there.
        self._awake.set()

    def progress(self) -> float | None:
        """Returns a value that keeps changing during sleep, so that callers do not take the wait for a hang."""
        return None if self._has_weights else time.monotonic()

    async def sleep(self) -> None:
        """Frees the device. New requests wait from here until the service is wholly awake."""
        self._awake.clear()
        if self._has_weights:
            await self._release()
            self._has_weights = False

    async def wake(self, only_weights: bool = False) -> None:
        """Brings the weights back, and then, unless `only_weights`, the cache. A step that is done is skipped."""
        if not self._has_weights:
            await self._restore_weights()
            self._has_weights = True
        if not only_weights and not self._awake.is_set():
            await self._resume()
            self._awake.set()

    async def _until_awake(self) -> None:
        while not self._awake.is_set():  # The service may be asleep again by the time that a waiter runs.
            await self._awake.wait()

    def _check_turn(self, work: str, *, only_weights: bool = False) -> None:
        """Raises unless the service is awake or, with `only_weights`, at least has its weights on the device.

        Working while asleep would crash on a GPU, and might pass unseen on a CPU.
        """
        is_ready = self._has_weights if only_weights else self._awake.is_set()
        if not is_ready:
            raise RunError(f"A role that is asleep was asked to {work}.")

    @abstractmethod
    async def _release(self) -> None:
        """Moves the weights off the device, and drops any cache. Unfinished replies keep their tokens."""

    @abstractmethod
    async def _restore_weights(self) -> None:
        """Moves the weights back onto the device, without the cache, so that a weight sync can write to them."""

    @abstractmethod
    async def _resume(self) -> None:
        """Makes the cache again. Unfinished replies go on from their tokens."""

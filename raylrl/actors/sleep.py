"""Lets an inference engine or a scoring model share its GPUs, by going to sleep while another process uses them.

In a colocated run, sampling and training alternate on the same GPUs. A sleeping service has moved its weights to host
memory and dropped its KV cache.
"""

import asyncio
import time
from abc import ABC, abstractmethod

from raylrl.errors import RunError


class SleepableService(ABC):
    """The base class of a service that can sleep.

    It wakes in two steps, restoring first its weights and then its KV cache. Between the two steps, the GPU still has
    room for the trainer's copy of the weights, so the trainer can send new weights then.
    """

    def __init__(self) -> None:
        self._has_weights = True  # Whether the weights are on the device.
        self._awake = asyncio.Event()  # Set only while both the weights and the cache are on the device.
        self._awake.set()

    def progress(self) -> float | None:
        """Returns a value that keeps changing while the service sleeps, and None while it has its weights.

        A caller that waits for an answer polls this, and times out only if nothing changes. So a request that is
        waiting for the service to wake is not taken for a hang.
        """
        return None if self._has_weights else time.monotonic()

    async def sleep(self) -> None:
        """Frees the device. New requests wait from here until the service is wholly awake."""
        self._awake.clear()
        if self._has_weights:
            await self._release_device()
            self._has_weights = False

    async def wake(self, only_weights: bool = False) -> None:
        """Restores the weights and then, unless `only_weights`, the cache. Whatever is already in place is skipped."""
        if not self._has_weights:
            await self._restore_weights()
            self._has_weights = True
        if not only_weights and not self._awake.is_set():
            await self._restore_cache_and_resume()
            self._awake.set()

    async def _wait_until_awake(self) -> None:
        while not self._awake.is_set():  # The service may be asleep again by the time that a waiter runs.
            await self._awake.wait()

    def _check_awake(self, action: str) -> None:
        """Raises unless the service is wholly awake.

        `action` says what the service was asked to do, for the error's message.
        Working while asleep would crash on a GPU, and might pass unseen on a CPU.
        """
        if not self._awake.is_set():
            raise RunError(f"A role that is asleep was asked to {action}.")

    def _check_weights_on_device(self, action: str) -> None:
        """Raises as `_check_awake` does, but lets a service pass that has its weights back and no cache yet."""
        if not self._has_weights:
            raise RunError(f"A role that is asleep was asked to {action}.")

    @abstractmethod
    async def _release_device(self) -> None:
        """Moves the weights off the device, and drops any cache. Unfinished replies keep their tokens."""

    @abstractmethod
    async def _restore_weights(self) -> None:
        """Moves the weights back onto the device, without the cache, so that new weights can be copied into them."""

    @abstractmethod
    async def _restore_cache_and_resume(self) -> None:
        """Allocates the cache again, and continues the unfinished replies from the tokens that they have."""

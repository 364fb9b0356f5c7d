"""The smallest service that a pool can host."""

import asyncio
import os
import time
from pathlib import Path

from raylrl.errors import RunError
from raylrl.records import Health


class Sleeper:
    def __init__(self, obstacle=None):
        self._obstacle, self._turn = obstacle, asyncio.Lock()
        self._health = Health()

    async def start(self):
        if self._obstacle and Path(self._obstacle).exists():
            raise OSError("the card has fallen off the bus")

    async def health(self):
        return self._health

    async def report(self, load):
        self._health = Health(load_over_capacity=load)

    async def queue(self, seconds):
        async with self._turn:
            return await self.sleep(seconds)

    async def stammer(self):
        raise RunError("bad \ud83d")

    async def crash(self):
        os._exit(1)

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)
        return os.getpid()


class Loader:
    """It blocks its actor as a model's loading does, and downloads all the while or not at all."""

    def __init__(self, seconds, bytes_each_time):
        self._seconds, self._piece = seconds, bytes(bytes_each_time)

    async def start(self):
        for _ in range(10 * self._seconds):
            Path(os.devnull).write_bytes(self._piece)
            time.sleep(0.1)

"""The smallest service that a pool can host."""

import asyncio
import os
from pathlib import Path


class Sleeper:
    def __init__(self, obstacle=None):
        self._obstacle = obstacle

    async def start(self):
        if self._obstacle and Path(self._obstacle).exists():
            raise OSError("the card has fallen off the bus")

    async def crash(self):
        os._exit(1)

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

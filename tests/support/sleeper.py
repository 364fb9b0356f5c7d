"""The smallest service that a pool can host."""

import asyncio
import os


class Sleeper:
    async def start(self):
        pass

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

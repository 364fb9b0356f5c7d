"""A limit per minute, kept by spacing calls evenly: servers enforce such limits over seconds, so a burst fails."""

import asyncio
import time


class Pace:
    def __init__(self, per_minute: float | None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self._free_at = 0.0

    @property
    def wait_s(self) -> float:
        return self._free_at - time.monotonic()

    def charge(self, amount: float) -> None:
        self._free_at = max(self._free_at, time.monotonic()) + amount * self._seconds_each


class Quota:
    """Requests and tokens per minute. Callers go in the order in which they came."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self.requests, self.tokens = Pace(requests_per_minute), Pace(tokens_per_minute)
        self._queue = asyncio.Lock()

    async def take(self, tokens: float) -> None:
        async with self._queue:
            while (wait_s := max(self.requests.wait_s, self.tokens.wait_s)) > 0:
                await asyncio.sleep(wait_s)
            self.requests.charge(1)
            self.tokens.charge(tokens)

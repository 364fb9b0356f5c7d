"""Tells a server that is down from a request that it cannot answer, and waits for the first to come back."""

import asyncio
from collections.abc import Awaitable, Callable

from raylrl.errors import CAUSED_BY_OUTAGE, ModelFailure
from raylrl.records import ChatResult

Attempt = Callable[[], Awaitable[ChatResult]]
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30


class RetryPolicy:
    """After a failure, it repeats the last call that worked. If that fails too, the server is down."""

    def __init__(self, greeting: Attempt) -> None:
        self._known_good = greeting
        self._probe: asyncio.Task[bool] | None = None
        self.outage: str | None = None

    async def call(self, call: Attempt) -> ChatResult:
        """It waits without end. The driver sets the limit, as it alone can save the run."""
        has_failed_alone = False
        while True:
            try:
                answers = await call()
            except ModelFailure as error:
                if error.kind not in CAUSED_BY_OUTAGE:
                    raise
                if not await self._was_down():
                    if has_failed_alone:  # The first such failure could be an outage that had just ended.
                        raise
                    has_failed_alone = True
            else:
                self._known_good = call
                return answers

    async def _was_down(self) -> bool:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._until_up())
        return await asyncio.shield(self._probe)

    async def _until_up(self) -> bool:
        pause_s = FIRST_PAUSE_S
        try:
            while cause := await self._fault():
                self.outage = cause
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            return self.outage is not None
        finally:
            self.outage = None

    async def _fault(self) -> str | None:
        try:
            await self._known_good()
        except ModelFailure as error:
            return str(error) if error.kind in CAUSED_BY_OUTAGE else None
        return None

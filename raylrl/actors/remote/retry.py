"""Waits out an outage of a remote model's server, so that no reply goes unscored only because the server was down.

This acts on a call that has failed after all of the openai library's own retries.
"""

import asyncio
from collections.abc import Awaitable, Callable

from raylrl.errors import CAUSED_BY_OUTAGE, ModelFailure
from raylrl.records import ChatResult

ModelCall = Callable[[], Awaitable[ChatResult]]
FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 30


class RetryPolicy:
    """Tells a server that is down from a request that the server cannot answer.

    After a failure, it repeats the last call that worked, as a probe. If the probe fails too, the server is down.
    """

    def __init__(self, test_call: ModelCall) -> None:
        """`test_call` is a call that any working server answers. It is the probe until another call has worked."""
        self._last_working_call = test_call
        self._probe_task: asyncio.Task[bool] | None = None
        self.outage_error: str | None = None
        """While the server is down, the error that the probe last met."""

    async def call_through_outages(self, model_call: ModelCall) -> ChatResult:
        """Returns the result of `model_call`, making it again after each outage.

        There is no timeout here. The run's driver watches how long an outage lasts, as only the driver can save a
        checkpoint before it gives up.
        """
        has_failed_while_up = False
        while True:
            try:
                result = await model_call()
            except ModelFailure as error:
                if error.kind not in CAUSED_BY_OUTAGE:  # These kinds, such as "timeout", may mean an outage.
                    raise
                was_down = await self._wait_out_any_outage()
                if not was_down:
                    # The server is up, so the request itself seems to be at fault. It still gets one more try, as an
                    # outage may have ended between its failure and the probe.
                    if has_failed_while_up:
                        raise
                    has_failed_while_up = True
            else:
                self._last_working_call = model_call
                return result

    async def _wait_out_any_outage(self) -> bool:
        """Waits until the server is up, and returns whether it was down. All callers share one probe."""
        if self._probe_task is None or self._probe_task.done():
            self._probe_task = asyncio.create_task(self._probe_until_up())
        return await asyncio.shield(self._probe_task)  # Cancelling one caller must not cancel the others' probe.

    async def _probe_until_up(self) -> bool:
        """Probes with growing pauses until the server answers. Returns whether any probe failed."""
        pause_s = FIRST_PAUSE_S
        try:
            while True:
                outage = await self._probe_once()
                if not outage:
                    return self.outage_error is not None  # It is set if an earlier round of this loop failed.
                self.outage_error = outage
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
        finally:
            self.outage_error = None

    async def _probe_once(self) -> str | None:
        """Returns the error that shows the server to be down, or None if it is up."""
        try:
            await self._last_working_call()
        except ModelFailure as error:
            if error.kind in CAUSED_BY_OUTAGE:
                return str(error)
        return None

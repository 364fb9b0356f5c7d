"""Tries a row again when its process dies or its code fails, and sets aside (skips) a row that keeps failing.

A row that crashes a process also ends every other row in that process, so a death does not show which row is at
fault. To find out, rows that have met a death are isolated more and more. Only a few rows may make their last attempt
but one at the same time. While a row makes its last attempt, no other row makes either of its last two attempts. The
innocent rows then pass, and only the row at fault uses up its attempts.

An `Item` is a data row with its id and the key of its data source. An `Episode` is all the replies that one row
produced. A "pool" is the replicas (Ray actors) that serve one model, or that run code in a sandbox.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from raylrl.config.supervision import RecoverySettings
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.errors import CallFailed, ReplicaFailure, RunError, TaskError
from raylrl.records import SET_ASIDE_COUNTER, Episode
from raylrl.rollout.outage import OutageWatch

T = TypeVar("T")
MAX_SUSPECT_ROWS = 16  # How many rows may make their last attempt but one at the same time.


class RowRetries:
    """Retries rows after two kinds of error.

    `ReplicaFailure` means that a process died under the row. `CallFailed` means that the row's call raised an error or
    passed its deadline, and its subclass `TaskError` that the error came from the task's own code.
    """

    def __init__(self, settings: RecoverySettings, outages: OutageWatch) -> None:
        self._settings = settings
        self._outages = outages
        self._permits = asyncio.Semaphore(MAX_SUSPECT_ROWS)
        self._last_attempt_lock = asyncio.Lock()
        self._rows_begun = 0
        self._rows_set_aside = 0
        self._has_reported_retry = False

    async def run_with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of `attempt()`, or raises its error once the row has no attempt left.

        A row may meet `recovery.retries` deaths. After a failed call it is tried only once more, since with the same
        seeds a third attempt would fare no better.
        """
        deaths = 0
        has_failed_before = False
        while True:
            started_at = time.monotonic()
            try:
                async with self._isolated(deaths):
                    return await attempt()
            except ReplicaFailure:
                deaths += 1
                if deaths > self._settings.retries:
                    raise
            except CallFailed as error:
                was_any_pool_down = self._outages.last_outage_at >= started_at
                if was_any_pool_down and not isinstance(error, TaskError):
                    continue  # An attempt that had to wait for a pool that was down is not held against its row.
                if has_failed_before or self._settings.retries == 0:
                    raise
                has_failed_before = True
                if not self._has_reported_retry:  # Without this line, a fault that comes and goes would never be seen.
                    self._has_reported_retry = True
                    say(f"A row that fails is tried once more. The first to fail: {error}")

    async def await_or_set_aside(self, work: Awaitable[Episode], item: Item, episode_id: str) -> Episode:
        """Returns the episode that `work` gives or, if its row has failed for good, an episode with no replies.

        Raises if more than the share `recovery.max_set_aside` of all rows have failed for good.
        """
        self._rows_begun += 1
        try:
            return await work
        except (ReplicaFailure, CallFailed) as error:
            self._rows_set_aside += 1
            # Early in a run the share comes to less than one row, so at least `retries` rows are allowed.
            allowed_rows = max(self._settings.retries, self._settings.max_set_aside * self._rows_begun)
            if self._rows_set_aside > allowed_rows:
                raise RunError(
                    f"{self._rows_set_aside} of {self._rows_begun} rows kept failing, "
                    f"beyond recovery.max_set_aside. {error}"
                ) from None
            say(f"Row {item.id} keeps failing, and is set aside. {error}")
            return Episode(
                id=episode_id,
                row_id=item.id,
                row=item.row,
                replies=[],
                counts=Counter({SET_ASIDE_COUNTER: 1}),
                abort_reason=str(error),
                source=item.source,
            )

    @asynccontextmanager
    async def _isolated(self, deaths: int) -> AsyncIterator[None]:
        """Waits until a row that has met this many deaths may run. A first attempt never waits."""
        retries_left = self._settings.retries - deaths
        async with AsyncExitStack() as held:
            if deaths > 0 and retries_left == 0:
                # A last attempt takes every permit. Without the lock, two such attempts could each take some
                # permits, and then wait for each other for ever.
                await held.enter_async_context(self._last_attempt_lock)
                for _ in range(MAX_SUSPECT_ROWS):
                    await held.enter_async_context(self._permits)
            elif deaths > 0 and retries_left == 1:
                await held.enter_async_context(self._permits)
            yield

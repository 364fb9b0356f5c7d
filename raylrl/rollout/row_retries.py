"""Tries a row again when its process dies or its code fails, and sets aside one that keeps failing.

A row that crashes a process takes every other row in that process with it. So a row's last attempt runs alone, and the
one before beside a few others: the others then pass, and the blame falls on the right one.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from raylrl.config.settings import RecoverySettings
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.errors import CallFailed, ReplicaFailure, RunError, TaskError
from raylrl.records import SET_ASIDE, Episode
from raylrl.rollout.outage import OutageWatch

T = TypeVar("T")
FEW_ROWS = 16


class RowRetries:
    def __init__(self, settings: RecoverySettings, outages: OutageWatch) -> None:
        self._settings, self._outages = settings, outages
        self._few_at_once, self._alone = asyncio.Semaphore(FEW_ROWS), asyncio.Lock()
        self._begun = self._set_aside = 0
        self._has_told = False

    async def until_done(self, attempt: Callable[[], Awaitable[T]]) -> T:
        deaths, has_failed = 0, False
        while True:
            began = time.monotonic()
            try:
                async with self._isolated(deaths):
                    return await attempt()
            except ReplicaFailure:
                deaths += 1
                if deaths > self._settings.retries:
                    raise
            except CallFailed as error:
                # An attempt that had to wait for a pool that was down is not held against its row.
                if isinstance(error, TaskError) or self._outages.last_seen_at < began:
                    if has_failed or not self._settings.retries:  # With the same seed, a third would fare no better.
                        raise
                    has_failed = True
                    if not self._has_told:  # Or a fault that comes and goes would never be seen.
                        self._has_told = True
                        say(f"A row that fails is tried once more. The first to fail: {error}")

    async def unless_set_aside(self, work: Awaitable[Episode], item: Item, episode_id: str) -> Episode:
        self._begun += 1
        try:
            return await work
        except (ReplicaFailure, CallFailed) as error:
            self._set_aside += 1
            if self._set_aside > max(self._settings.retries, self._settings.max_set_aside * self._begun):
                count = f"{self._set_aside} of {self._begun} rows kept failing, beyond recovery.max_set_aside."
                raise RunError(f"{count} {error}") from None
            say(f"Row {item.id} keeps failing, and is set aside. {error}")
            return Episode(
                episode_id, item.id, item.row, [], Counter([SET_ASIDE]), failure=str(error), source=item.source
            )

    @asynccontextmanager
    async def _isolated(self, deaths: int) -> AsyncIterator[None]:
        left = self._settings.retries - deaths
        async with AsyncExitStack() as stack:
            if deaths and not left:
                await stack.enter_async_context(self._alone)
            permits = {0: FEW_ROWS, 1: 1}.get(left, 0) if deaths else 0
            for _ in range(permits):
                await stack.enter_async_context(self._few_at_once)
            yield

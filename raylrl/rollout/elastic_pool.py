"""A pool whose size can change while it serves, and that measures how much it is needed.

    starting ──▶ loaded ──▶ serving ──▶ leaving ──▶ ended

A frozen model's replica passes straight through `loaded`, and a leaver ends once it has drained. An engine of a policy
serves only after a sync has verified its weights. It ends only after a sync has rebuilt the broadcast without it, as
NCCL does not take kindly to a member that vanishes.
"""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.rollout.member import Member, Service
from raylrl.rollout.pool import Pool
from raylrl.waiting import all_of

DRAIN_POLL_S = 0.1


@dataclass
class Reading:
    """A pool's state, and its running totals of seconds."""

    serving: int = 0
    coming: int = 0
    start_s: float = 0.0
    """How long the latest replica took to start, with any wait for its node."""
    has_failed: bool = False
    """Whether the latest newcomer did."""
    busy_s: float = 0.0
    queued_s: float = 0.0
    """With more work than its slots."""
    tight_s: float = 0.0
    """With more work than one replica fewer would have slots for."""
    needed_s: float = 0.0
    """The integral of the replicas that would leave nothing queued."""


class ElasticPool(Pool):
    def __init__(self, service: Service, replicas: int, settings: Settings) -> None:
        super().__init__(service, replicas, settings)
        self.least, self.demand = replicas, 0
        self._reading, self._read_at = Reading(), time.monotonic()
        self._in_sync: list[Member] = []
        self._next_sync: list[Member] = []

    async def start(self) -> None:
        started = time.monotonic()
        await super().start()
        self._reading.start_s = time.monotonic() - started

    async def serve(self, method: str, arguments: tuple[Any, ...], *, load: int, slots: int, request: str = "") -> Any:
        self.read()
        self.demand += slots
        try:
            return await self.call(method, *arguments, load=load, request=request)
        finally:
            self.read()
            self.demand -= slots

    def read(self) -> Reading:
        """Brings the totals up to now. Call it before anything changes."""
        reading, needed, now = self._reading, self.demand / self._service.slots, time.monotonic()
        elapsed_s, self._read_at = now - self._read_at, now
        reading.serving, reading.coming = len(self._in_state("serving")), len(self._in_state("starting", "loaded"))
        reading.busy_s += elapsed_s * (needed > 0)
        reading.queued_s += elapsed_s * (needed > reading.serving)
        reading.tight_s += elapsed_s * (needed > reading.serving - 1)
        reading.needed_s += elapsed_s * needed
        return replace(reading)

    def resize(self, replicas: int) -> None:
        """Returns at once. The newest go first, so that the nodes that came for them can go too."""
        self.read()
        staying = self._in_state("starting", "loaded", "serving")
        for _ in range(replicas - len(staying)):
            member = self._add(retries=None)
            self._assign(member, self._welcome(member))
        for member in sorted(staying, key=lambda it: it.state != "serving")[replicas:]:
            member.state = "leaving"
            if member not in self._in_sync:
                self._assign(member, self._drain(member))

    @property
    def wants_sync(self) -> bool:
        """Whether an engine waits to join, or to leave."""
        return bool(self._in_state("loaded")) or any(it.state == "leaving" for it in self._in_sync)

    async def begin_sync(self) -> list[tuple[Any, str | None]]:
        """The engines that are to get the next weights, with their nodes. One that has died is left out."""
        await all_of(map(self._ping, self._in_state("loaded", "serving")))
        self._next_sync = self._in_state("loaded", "serving")
        self._in_sync = list(dict.fromkeys(self._in_sync + self._next_sync))
        return [(member.handle, member.node) for member in self._next_sync]

    def end_sync(self) -> None:
        """Says that all of those have been verified."""
        self.read()
        for member in self._in_sync:
            if member not in self._next_sync:
                self._assign(member, self._drain(member))
            elif member.state == "loaded":
                member.state = "serving"
        self._in_sync = self._next_sync

    def evict(self, handle: Any, cause: RunError) -> None:
        """An engine whose sync failed may hold half of the new weights."""
        for member in [it for it in self._members if it.handle == handle]:
            self.lose(member, cause)

    async def _ping(self, member: Member) -> None:
        try:
            await member.place("health_s")
        except RunError as error:
            self.lose(member, error)

    def _admit(self, member: Member) -> None:
        self.read()
        self._reading.start_s, self._reading.has_failed = time.monotonic() - member.began, False
        super()._admit(member)

    def _give_up(self, member: Member, cause: RunError) -> None:
        self._reading.has_failed = True
        super()._give_up(member, cause)

    async def _drain(self, member: Member) -> None:
        while member.activity.calls:
            await asyncio.sleep(DRAIN_POLL_S)
        self._end(member)

    def _end(self, member: Member) -> None:
        self.read()
        self._in_sync = [it for it in self._in_sync if it is not member]
        self._next_sync = [it for it in self._next_sync if it is not member]
        super()._end(member)

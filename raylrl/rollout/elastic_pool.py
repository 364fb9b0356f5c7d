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

from ray.exceptions import RayError

from raylrl.config.settings import Timeouts
from raylrl.errors import RunError, first_line
from raylrl.rollout.pool import Member, Pool, Service

DRAIN_POLL_S, PING_S = 0.1, 30


@dataclass
class Reading:
    """A pool's state, and its running totals of seconds."""

    serving: int = 0
    coming: int = 0
    start_s: float = 0.0
    """How long the latest replica took to start, with any wait for its node."""
    failure: str | None = None
    """Of the latest newcomer."""
    busy_s: float = 0.0
    queued_s: float = 0.0
    """With more work than its slots."""
    tight_s: float = 0.0
    """With more work than one replica fewer would have slots for."""
    needed_s: float = 0.0
    """The integral of the replicas that would leave nothing queued."""


class ElasticPool(Pool):
    def __init__(self, service: Service, replicas: int, timeouts: Timeouts) -> None:
        super().__init__(service, replicas, timeouts)
        self.least, self.demand = replicas, 0
        self._reading, self._read_at = Reading(), time.monotonic()
        self._chores: dict[Member, asyncio.Task[None]] = {}
        self._in_sync: list[Member] = []
        self._next_sync: list[Member] = []

    async def start(self) -> None:
        started = time.monotonic()
        await super().start()
        self._reading.start_s = time.monotonic() - started

    async def serve(self, method: str, arguments: tuple[Any, ...], *, load: int, slots: int) -> Any:
        self.read()
        self.demand += slots
        try:
            return await self.call(method, *arguments, load=load)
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
            self._members.append(member := replace(self._new_member(), state="starting"))
            self._chores[member] = asyncio.create_task(self._welcome(member))
        for member in sorted(staying, key=lambda it: it.state != "serving")[replicas:]:
            member.state = "leaving"
            if member not in self._in_sync:
                self._dismiss(member)

    @property
    def wants_sync(self) -> bool:
        return set(self._in_state("loaded", "serving")) != set(self._in_sync)

    async def begin_sync(self) -> list[Any]:
        """The engines that are to get the next weights. A newcomer that has died since it loaded is left out."""
        for member in self._in_state("loaded"):
            try:
                await asyncio.wait_for(member.handle.node.remote(), PING_S)
            except (RayError, TimeoutError):
                self._reading.failure, member.state = "It was lost before it got its weights.", "leaving"
                self._dismiss(member)
        self._next_sync = self._in_state("loaded", "serving")
        self._in_sync = list(dict.fromkeys(self._in_sync + self._next_sync))
        return [member.handle for member in self._next_sync]

    def end_sync(self) -> None:
        """Says that all of those have been verified."""
        self.read()
        for member in self._in_sync:
            if member not in self._next_sync:
                self._dismiss(member)
            elif member.state == "loaded":
                member.state = "serving"
        self._in_sync = self._next_sync

    def stop(self) -> None:
        for chore in self._chores.values():
            chore.cancel()
        super().stop()

    async def _welcome(self, member: Member) -> None:
        started = time.monotonic()
        try:
            await self._start(member)
        except RunError as error:  # The run goes on with the replicas that it has.
            self._reading.failure = first_line(error)
            self._end(member)
            return
        self.read()
        self._reading.start_s, self._reading.failure = time.monotonic() - started, None
        member.state = "loaded" if self._service.needs_weights else "serving"

    def _dismiss(self, member: Member) -> None:
        if member in self._chores:
            self._chores[member].cancel()
        self._chores[member] = asyncio.create_task(self._drain(member))

    async def _drain(self, member: Member) -> None:
        while member.calls:
            await asyncio.sleep(DRAIN_POLL_S)
        self._end(member)

    def _end(self, member: Member) -> None:
        member.end()
        self._members.remove(member)
        del self._chores[member]

"""The replicas of one service: who is alive, and how many there should be. Requests never pass through a pool.

    starting ──▶ loaded ──▶ serving ──▶ leaving ──▶ ended

A replica that dies or fails its health check is replaced. Only a policy's engine that joins later waits in `loaded`,
until a sync has verified its weights. One that leaves ends only after a sync has rebuilt the broadcast without it, as
an NCCL group breaks if a member vanishes. Replicas that take turns load within a turn, and never leave.
"""

import asyncio
import itertools
import time
from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from raylrl.cluster.nodes import is_node_lost
from raylrl.cluster.replica import Replica, Service, SharedGpu
from raylrl.cluster.turns import Turns
from raylrl.cluster.waiting import RetryBudget, gather_or_cancel, until_unhealthy
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RoleException, RunError, first_sentence

RESTART_AFTER_S = 2
EXIT_S = 5  # Killing an actor returns at once, and vLLM's processes hold its GPU memory until they have followed it.
LEAVING_GRACE_S = 1  # For callers to hear that a replica has left, so that none takes its end for a failure.


@dataclass
class PoolStats:
    """A pool's size, and running totals of how many seconds it has spent under each load."""

    serving: int = 0
    coming: int = 0
    """Replicas that are starting, or that wait for weights."""
    start_s: float = 0.0
    """How long the latest replica took to start, with any wait for its node."""
    has_failed: bool = False
    """Whether the latest replica that was added failed to start."""
    busy_s: float = 0.0
    queued_s: float = 0.0
    """With more work than its replicas have slots or cache for."""
    tight_s: float = 0.0
    """With more work than one replica fewer would have slots or cache for."""
    needed_replica_s: float = 0.0
    """The integral over time of the number of replicas that would leave nothing queued."""


class Pool:
    """It lives on the driver's event loop, and begins to start its replicas as soon as it is made."""

    def __init__(
        self,
        service: Service,
        size: int,
        settings: Settings,
        seats: Sequence[Sequence[SharedGpu]] = (),
        turns: Turns | None = None,
    ) -> None:
        """`seats` has the cards of each replica that is to take `turns`."""
        self.seats, self._turns, self._gpus_free_at = seats, turns, 0.0
        self.min_size, self.demand = size, 0
        self._service, self._settings, self._numbers = service, settings, itertools.count()
        self._replicas: list[Replica] = []
        self._tasks: dict[Replica, asyncio.Task[None]] = {}  # Each starts, watches or ends its replica.
        self._drains: dict[Replica, Any] = {}
        self._in_broadcast: list[Replica] = []
        self._being_synced: list[Replica] = []
        self._stats, self._stats_at = PoolStats(), time.monotonic()
        self._error: Exception | None = None
        first = [self._launch(retries=None) for _ in range(size)]  # With no retries: see `_start`.
        self._starting = asyncio.create_task(self._start(first))

    @property
    def is_started(self) -> bool:
        return self._starting.done()

    @property
    def gpus(self) -> float:
        resources = self._service.resources
        return sum(resources.gpus for it in self._replicas if it.node and not it.turn_gpus) if resources else 0

    @property
    def outage(self) -> str | None:
        """Why a pool that has started answers no request now, if it does not."""
        if serving := self.in_state("serving"):
            return serving[0].health.outage
        return "it is being replaced" if self.is_started else None

    def in_state(self, *states: str) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state in states]

    def serving(self) -> list[Replica]:
        """The replicas that take requests now. Raises if none is left, and none will come."""
        if self._error and not self.in_state("starting", "loaded", "serving"):
            raise self._error
        return self.in_state("serving")

    async def placed(self) -> None:
        """Returns once each replica has its node. They go on to load."""
        try:
            await gather_or_cancel(replica.wait_for_node() for replica in self._replicas)
        finally:
            self.serving()  # If one failed to load and so ended the others, that is the cause to raise.

    async def started(self) -> list[Replica]:
        await asyncio.wait([self._starting])
        return self.serving()

    def stop(self, cause: Exception | None = None) -> None:
        self._error = cause or RunError(f"{self._service.role} has been stopped.")
        self._starting.cancel()
        for replica in list(self._replicas):
            self._end(replica)

    def fail(self, actor: Any, cause: RunError) -> None:
        """Ends the replica with this actor, and starts another in its place if retries are left."""
        for replica in [it for it in self._replicas if it.actor == actor]:
            has_served, recovery = replica.state == "serving", self._settings.recovery
            retries = RetryBudget(recovery.retries, recovery.node_retries) if has_served else replica.retries
            if replica.state == "leaving":
                self._end(replica)
            elif retries is None:
                self._give_up(replica, cause)
            else:
                self._end(replica)
                say(f"{first_sentence(cause)} It is being replaced.")
                successor = self._launch(retries)
                self._assign(successor, self._join(successor) if has_served else self._retry(successor, replica, cause))

    def resize(self, size: int) -> None:
        """Returns at once. The newest replicas leave first, so that the nodes that came for them can go too."""
        self.stats()
        staying = self.in_state("starting", "loaded", "serving")
        for _ in range(size - len(staying)):
            replica = self._launch(retries=None)
            self._assign(replica, self._join(replica))
        for replica in sorted(staying, key=lambda it: (not it.turn_gpus, it.state != "serving"))[size:]:
            if replica.state == "serving":
                self._drains[replica] = replica.actor.drain.remote()
            replica.state = "leaving"
            if replica not in self._in_broadcast:
                self._assign(replica, self._leave(replica))

    def set_demand(self, slots: int) -> None:
        """`slots` counts the sequences, programs or calls that callers have in flight or waiting."""
        self.stats()
        self.demand = slots

    def stats(self) -> PoolStats:
        """Brings the totals up to now. Whatever changes the pool's size or demand calls this first."""
        stats, needed, now = self._stats, self._needed_replicas(), time.monotonic()
        elapsed_s, self._stats_at = now - self._stats_at, now
        stats.serving, stats.coming = len(self.in_state("serving")), len(self.in_state("starting", "loaded"))
        stats.busy_s += elapsed_s * (needed > 0)
        stats.queued_s += elapsed_s * (needed > stats.serving)
        stats.tight_s += elapsed_s * (needed > stats.serving - 1)
        stats.needed_replica_s += elapsed_s * needed
        return replace(stats)

    def _needed_replicas(self) -> float:
        """An engine may run out of cache before it does of slots. It tells that only in each health check."""
        load = sum(it.health.load for it in self.in_state("serving")) if self.demand else 0
        return max(self.demand / self._service.slots, load)

    @property
    def wants_sync(self) -> bool:
        """Whether an engine waits for a weight sync, to join or to leave."""
        return bool(self.in_state("loaded")) or any(it.state == "leaving" for it in self._in_broadcast)

    async def begin_sync(self) -> list[Replica]:
        """The engines that are to get the next weights. One that has died is left out."""
        await gather_or_cancel(map(self._ping, self.in_state("loaded", "serving")))
        self._being_synced = self.in_state("loaded", "serving")
        self._in_broadcast = list(dict.fromkeys(self._in_broadcast + self._being_synced))
        return list(self._being_synced)

    def end_sync(self) -> None:
        """Call it once all engines from `begin_sync` have verified their weights. New ones then serve."""
        self.stats()
        for replica in self._in_broadcast:
            if replica not in self._being_synced:
                self._assign(replica, self._leave(replica))
            elif replica.state == "loaded":
                replica.state = "serving"
        self._in_broadcast = self._being_synced

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Within this, all of its replicas are awake."""
        return self._turns.of(self) if self._turns and self.seats else nullcontext()

    async def sleep(self) -> None:
        await gather_or_cancel(self._switch(it, "sleep") for it in self.in_state("loaded", "serving") if it.turn_gpus)
        await asyncio.sleep(self._gpus_free_at - time.monotonic())

    async def wake(self, *, only_weights: bool = False) -> None:
        replicas = self.in_state("loaded", "serving")
        await gather_or_cancel(self._switch(it, "wake", only_weights) for it in replicas if it.turn_gpus)

    async def _switch(self, replica: Replica, method: str, *arguments: Any) -> None:
        work = replica.actor.call.remote(method, *arguments)
        try:
            if method == "sleep":  # It may first finish the requests that it has.
                await replica.wait(work, "episode_s", method, replica.actor.progress.remote)
            else:
                await replica.wait(work, "sync_s", method)
        except RoleException:  # Such as a lack of memory, which a replacement would meet too.
            raise
        except RunError as error:
            self.fail(replica.actor, error)

    async def _start(self, replicas: list[Replica]) -> None:
        """A first replica that fails to start is not replaced, as the cause is then in the settings or the model."""
        try:
            async with self.turn():
                await gather_or_cancel(replica.start(self._service) for replica in replicas)
        except Exception as error:
            self.stop(error)
            return
        self.stats()
        self._stats.start_s = time.monotonic() - replicas[0].launched_at
        for replica in replicas:
            replica.state = "serving"  # An engine itself holds requests back until its first sync.
            self._assign(replica, self._watch(replica))

    def _launch(self, retries: RetryBudget | None) -> Replica:
        seat = next((it for it in self.seats if all(it != other.turn_gpus for other in self._replicas)), ())
        self._replicas.append(replica := Replica(self._service, next(self._numbers), self._settings.timeouts, seat))
        replica.retries = retries
        return replica

    def _assign(self, replica: Replica, work: Coroutine[Any, Any, None]) -> None:
        if replica in self._tasks:
            self._tasks[replica].cancel()
        self._tasks[replica] = asyncio.create_task(work)

    async def _retry(self, replica: Replica, failed: Replica, cause: RunError) -> None:
        assert replica.retries is not None
        if replica.retries.spend(is_node_lost=await is_node_lost(failed.node)):
            await asyncio.sleep(RESTART_AFTER_S)
            await self._join(replica)
        else:
            self._give_up(replica, cause)

    async def _join(self, replica: Replica) -> None:
        try:
            async with self.turn() if replica.turn_gpus else nullcontext():
                await replica.start(self._service)
        except RunError as error:
            self.fail(replica.actor, error)
            return
        self.stats()
        self._stats.start_s, self._stats.has_failed = time.monotonic() - replica.launched_at, False
        replica.state = "loaded" if self._service.needs_weights else "serving"
        if replica.retries:
            say(f"{self._service.role} has been replaced.")
        await self._watch(replica)

    async def _watch(self, replica: Replica) -> None:
        self.fail(replica.actor, await until_unhealthy(replica.check_health))

    async def _ping(self, replica: Replica) -> None:
        try:
            await replica.wait_for_node("health_s")
        except RunError as error:
            self.fail(replica.actor, error)

    async def _leave(self, replica: Replica) -> None:
        if replica in self._drains:
            with suppress(RunError):  # One that has died or frozen is ended all the same.
                await replica.wait(self._drains[replica], "episode_s", progress=replica.actor.progress.remote)
            await asyncio.sleep(LEAVING_GRACE_S)
        self._end(replica)

    def _give_up(self, replica: Replica, cause: RunError) -> None:
        self._stats.has_failed = True
        self._end(replica)
        if self.in_state("starting", "loaded", "serving"):
            say(f"{first_sentence(cause)} The run goes on without that replica.")
        else:
            self._error = RunError(f"No replacement came to serve, and recovery.retries are spent. {cause}")

    def _end(self, replica: Replica) -> None:
        self.stats()
        replica.stop()
        if any(it.gpu for it in replica.turn_gpus):
            self._gpus_free_at = time.monotonic() + EXIT_S
        self._replicas, self._in_broadcast, self._being_synced = (
            [it for it in each if it is not replica]
            for each in (self._replicas, self._in_broadcast, self._being_synced)
        )
        self._drains.pop(replica, None)
        if replica in self._tasks:
            self._tasks.pop(replica).cancel()

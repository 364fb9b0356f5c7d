"""A pool: the replicas (Ray actors) of one service, such as a model's engines, the code sandbox or rollout workers.

The pool knows which replicas are alive and how many there should be. Requests never pass through the pool, but go
straight to a replica through a `Balancer`. A replica goes through these states:

    starting ──▶ loaded ──▶ serving ──▶ leaving ──▶ ended

A replica that dies or fails its health check is replaced. Most replicas skip the state `loaded`. Only a policy's engine
that joins a running pool waits there, until a weight sync has given it the learner's weights. A leaving engine is ended
only after a sync has been done without it, as the NCCL group that carries the weights breaks if a member vanishes.

Under colocation, some replicas "take turns" on their GPUs with a learner or with other pools: only one side is awake,
and the others have offloaded their tensors. The GPUs of one such replica are its "seat", and are in its `turn_gpus`.
These replicas load during the pool's turn, and are the last to leave.

A replica's "slots" are how many sequences, programs or calls it works on at once. An argument such as "episode_s" or
"sync_s" names the setting under `timeouts` that is a call's deadline.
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

RESTART_AFTER_S = 2  # The pause before another try, after a replacement has failed to start.
# The time allowed for a killed replica to free its GPUs. `ray.kill` returns at once, but vLLM's child processes keep
# their GPU memory until they have ended too.
GPU_RELEASE_S = 5
# The time for callers to hear that a replica has left. A caller that had not heard would take its end for a failure.
LEAVING_GRACE_S = 1


@dataclass
class PoolStats:
    """A pool's size, and running totals of the seconds that it has spent under each kind of load."""

    serving: int = 0
    pending: int = 0
    """How many replicas are starting, or are waiting for weights."""
    start_s: float = 0.0
    """How long the latest replica took to start, including any wait for its node."""
    has_start_failed: bool = False
    """Whether the latest replica that was added failed to start."""
    busy_s: float = 0.0
    """The time with any work at all."""
    queued_s: float = 0.0
    """The time with more work than the replicas have slots or cache for."""
    queued_with_one_fewer_s: float = 0.0
    """The time with more work than one replica fewer would have slots or cache for."""
    needed_replica_s: float = 0.0
    """The integral over time of the number of replicas that would leave nothing queued."""


class Pool:
    """A pool lives on the driver's event loop, and begins to start its replicas as soon as it is made."""

    def __init__(
        self,
        service: Service,
        size: int,
        settings: Settings,
        colocated_gpus_by_replica: Sequence[Sequence[SharedGpu]] = (),
        turns: Turns | None = None,
    ) -> None:
        """Starts `size` replicas of the service.

        `colocated_gpus_by_replica` has a list of GPUs for each replica that takes turns.
        `turns` decides who has those GPUs at each moment. Any further replicas get GPUs of their own from Ray.
        """
        self.colocated_gpus_by_replica = colocated_gpus_by_replica
        self.min_size = size
        """The size that a caller may shrink the pool back to. The pool itself does not enforce it."""
        self.demand = 0
        """The sequences, programs or calls that callers have in flight or waiting."""
        self._service = service
        self._settings = settings
        self._turns = turns
        self._replica_numbers = itertools.count()
        self._replicas: list[Replica] = []  # All that have not ended, oldest first.
        self._tasks: dict[Replica, asyncio.Task[None]] = {}  # The one task that starts, watches or ends each replica.
        self._drain_refs: dict[Replica, Any] = {}  # For a leaving replica, the call that ends with its last request.
        self._being_synced: list[Replica] = []  # The engines of the present or the latest weight sync.
        # The engines that may be in the learner's NCCL group. An engine stays here until a sync has ended without it.
        self._connected_to_learner: list[Replica] = []
        self._gpus_free_at = 0.0  # When the replica that was ended last will have let go of its seat's GPUs.
        self._stats = PoolStats()
        self._stats_updated_at = time.monotonic()
        self._error: Exception | None = None  # Why no replica will come any more.
        first_replicas = [self._launch(retries=None) for _ in range(size)]
        self._starting = asyncio.create_task(self._start(first_replicas))

    # What the pool has

    @property
    def is_started(self) -> bool:
        """Whether the first replicas have all started, or failed to."""
        return self._starting.done()

    @property
    def reserved_gpu_count(self) -> float:
        """How many GPUs Ray has reserved for the replicas. A replica that takes turns has none reserved."""
        if self._service.resources is None:
            return 0
        replicas_with_own_gpus = [replica for replica in self._replicas if replica.node and not replica.turn_gpus]
        return sum(self._service.resources.gpus_per_process for _ in replicas_with_own_gpus)

    @property
    def outage_cause(self) -> str | None:
        """Why a pool that has started answers no request at present, or None if it does answer."""
        serving = self.replicas_in_state("serving")
        if serving:
            return serving[0].health.outage  # A remote model's one replica reports when its server is down.
        return "it is being replaced" if self.is_started else None

    def replicas_in_state(self, *states: str) -> list[Replica]:
        """Returns the replicas that are in any of `states`, oldest first."""
        return [replica for replica in self._replicas if replica.state in states]

    def serving_replicas(self) -> list[Replica]:
        """Returns the replicas that take requests. Raises if the pool has failed or stopped for good."""
        if self._error and not self._staying_replicas():
            raise self._error
        return self.replicas_in_state("serving")

    def _staying_replicas(self) -> list[Replica]:
        """Returns the replicas that serve or will serve, which are all but those that are leaving."""
        return self.replicas_in_state("starting", "loaded", "serving")

    async def wait_until_placed(self) -> None:
        """Returns once each replica has its node. The replicas go on loading."""
        try:
            await gather_or_cancel(replica.wait_for_node() for replica in self._replicas)
        finally:
            # If one replica failed to load and so ended the others, this raises that first cause.
            self.serving_replicas()

    async def wait_until_started(self) -> list[Replica]:
        """Waits until the first replicas have loaded, and returns the replicas that serve."""
        await asyncio.wait([self._starting])
        return self.serving_replicas()

    # Changing its replicas

    def stop(self, cause: Exception | None = None) -> None:
        """Ends every replica. From then on, `serving_replicas` raises `cause`."""
        self._error = cause or RunError(f"{self._service.role} has been stopped.")
        self._starting.cancel()
        for replica in list(self._replicas):
            self._end(replica)

    def replace_failed_replica(self, actor: Any, cause: RunError) -> None:
        """Ends the replica with this actor, and starts another in its place if retries are left.

        Several callers may report the same failure. All reports after the first do nothing.
        """
        failed = next((replica for replica in self._replicas if replica.actor == actor), None)
        if failed is None:
            return
        if failed.state == "leaving":
            self._end(failed)
            return
        has_served = failed.state == "serving"
        retries = failed.retries
        if has_served:  # A replica that has worked shows that one can, so its replacement has a fresh budget.
            retries = RetryBudget(self._settings.recovery.retries, self._settings.recovery.node_retries)
        if retries is None:  # The replica was no replacement and never served, so it is not tried again.
            self._give_up(failed, cause)
            return

        self._end(failed)
        say(f"{first_sentence(cause)} It is being replaced.")
        successor = self._launch(retries)
        if has_served:
            self._set_task(successor, self._start_and_watch(successor))
        else:
            self._set_task(successor, self._retry(successor, failed, cause))

    def resize(self, size: int) -> None:
        """Begins to start or to end replicas, so that there will be `size`. Returns at once."""
        self._update_stats()
        staying = self._staying_replicas()
        for _ in range(size - len(staying)):
            newcomer = self._launch(retries=None)
            self._set_task(newcomer, self._start_and_watch(newcomer))

        # Replicas that take turns are kept first, and then replicas that serve. Among equals, the newest leave first,
        # so that the autoscaler can remove the nodes that it added for them.
        in_order_of_keeping = sorted(staying, key=lambda replica: (not replica.turn_gpus, replica.state != "serving"))
        for replica in in_order_of_keeping[size:]:
            if replica.state == "serving":
                self._drain_refs[replica] = replica.actor.drain.remote()  # It now refuses new requests.
            replica.state = "leaving"
            if replica not in self._connected_to_learner:  # Otherwise `end_sync` ends it.
                self._set_task(replica, self._leave(replica))

    # Its load

    def set_demand(self, slots: int) -> None:
        """Records how many sequences, programs or calls the pool's callers have in flight or waiting."""
        self._update_stats()
        self.demand = slots

    def stats(self) -> PoolStats:
        """Returns a copy of the pool's statistics, as of now."""
        self._update_stats()
        return replace(self._stats)

    def _update_stats(self) -> None:
        """Adds the time since the last update to the totals. Whatever changes the size or the demand calls it first."""
        now = time.monotonic()
        elapsed_s = now - self._stats_updated_at
        self._stats_updated_at = now
        stats = self._stats
        stats.serving = len(self.replicas_in_state("serving"))
        stats.pending = len(self.replicas_in_state("starting", "loaded"))
        needed = self._needed_replicas()
        if needed > 0:
            stats.busy_s += elapsed_s
        if needed > stats.serving:
            stats.queued_s += elapsed_s
        if needed > stats.serving - 1:
            stats.queued_with_one_fewer_s += elapsed_s
        stats.needed_replica_s += elapsed_s * needed

    def _needed_replicas(self) -> float:
        """Returns how many replicas the present work would fill, by their slots or by what they report themselves.

        An engine may run out of cache before it runs out of slots, which it reports in each health check.
        """
        if not self.demand:  # The load that the replicas last reported may be out of date, so it is ignored.
            return 0.0
        reported_load = sum(replica.health.load_over_capacity for replica in self.replicas_in_state("serving"))
        return max(self.demand / self._service.slots, reported_load)

    # Weight syncs, for a policy's engines

    @property
    def wants_sync(self) -> bool:
        """Whether an engine is waiting for a weight sync, in order to join or to leave."""
        is_any_leaving = any(replica.state == "leaving" for replica in self._connected_to_learner)
        return is_any_leaving or bool(self.replicas_in_state("loaded"))

    async def begin_sync(self) -> list[Replica]:
        """Returns the engines that are to get the next weights. An engine that turns out to be dead is left out.

        Requests are served as before, and this may be called again without an `end_sync`. Until an `end_sync`, new
        engines do not serve, and none of the returned engines is ended for leaving.
        """
        await gather_or_cancel(self._ping(replica) for replica in self.replicas_in_state("loaded", "serving"))
        self._being_synced = self.replicas_in_state("loaded", "serving")
        newcomers = [replica for replica in self._being_synced if replica not in self._connected_to_learner]
        self._connected_to_learner = self._connected_to_learner + newcomers
        return list(self._being_synced)

    def end_sync(self) -> None:
        """Lets new engines serve, and ends leaving ones. Call it once the engines have verified the weights."""
        self._update_stats()
        for replica in self._connected_to_learner:
            if replica not in self._being_synced:
                self._set_task(replica, self._leave(replica))
            elif replica.state == "loaded":
                replica.state = "serving"
        self._connected_to_learner = self._being_synced

    # Taking turns on GPUs with other roles

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Returns a block within which all the pool's replicas are awake."""
        if self._turns and self.colocated_gpus_by_replica:
            return self._turns.turn_of(self)
        return nullcontext()

    async def sleep(self) -> None:
        """Has the replicas that take turns move their tensors off the GPUs, and waits until the GPUs are free."""
        await gather_or_cancel(self._sleep_or_wake(replica, "sleep") for replica in self._turn_takers())
        await asyncio.sleep(self._gpus_free_at - time.monotonic())  # If that time has passed, this returns at once.

    async def wake(self, *, only_weights: bool = False) -> None:
        """Has the replicas that take turns bring back their weights and, unless `only_weights`, their caches."""
        await gather_or_cancel(self._sleep_or_wake(replica, "wake", only_weights) for replica in self._turn_takers())

    def _turn_takers(self) -> list[Replica]:
        return [replica for replica in self.replicas_in_state("loaded", "serving") if replica.turn_gpus]

    async def _sleep_or_wake(self, replica: Replica, method: str, *arguments: Any) -> None:
        """Calls the replica's "sleep" or "wake". If the replica dies or hangs in it, it is replaced."""
        result_ref = replica.actor.call.remote(method, *arguments)
        try:
            if method == "sleep":  # The replica may first finish the requests that it has, which takes longer.
                # The deadline starts anew whenever `progress` shows that the replica has done some work.
                await replica.wait(result_ref, "episode_s", method, progress=replica.actor.progress.remote)
            else:
                await replica.wait(result_ref, "sync_s", method)
        except RoleException:  # The method raised an error, as for lack of memory. A replacement would raise it too.
            raise
        except RunError as error:
            self.replace_failed_replica(replica.actor, error)

    # The life of one replica

    async def _start(self, replicas: list[Replica]) -> None:
        """Starts the first replicas. A failure stops the pool, as its cause is then in the settings or the model."""
        try:
            async with self.turn():
                await gather_or_cancel(replica.start(self._service) for replica in replicas)
        except Exception as error:
            self.stop(error)
            return
        self._update_stats()
        self._stats.start_s = time.monotonic() - replicas[0].launched_at
        for replica in replicas:
            replica.state = "serving"  # A policy's engine itself holds requests back until its first sync.
            self._set_task(replica, self._watch(replica))

    def _launch(self, retries: RetryBudget | None) -> Replica:
        """Asks Ray for a new replica's actor, on a free seat if there is one. Its service is not started yet.

        `retries` is a replacement's budget of further tries. It is None for a replica that replaces no other.
        """
        taken_seats = [replica.turn_gpus for replica in self._replicas]
        free_seats = [seat for seat in self.colocated_gpus_by_replica if seat not in taken_seats]
        seat = free_seats[0] if free_seats else ()
        replica = Replica(self._service, next(self._replica_numbers), self._settings.timeouts, seat)
        replica.retries = retries
        self._replicas.append(replica)
        return replica

    def _set_task(self, replica: Replica, work: Coroutine[Any, Any, None]) -> None:
        """Makes `work` the replica's task, and cancels the task that it had."""
        if replica in self._tasks:
            self._tasks[replica].cancel()
        self._tasks[replica] = asyncio.create_task(work)

    async def _retry(self, replica: Replica, failed: Replica, cause: RunError) -> None:
        """Starts `replica` in place of `failed`, a replacement that never came to serve, if a retry is left."""
        assert replica.retries is not None
        was_node_lost = await is_node_lost(failed.node)
        if replica.retries.spend(is_node_lost=was_node_lost):
            await asyncio.sleep(RESTART_AFTER_S)
            await self._start_and_watch(replica)
        else:
            self._give_up(replica, cause)

    async def _start_and_watch(self, replica: Replica) -> None:
        """Starts a replica that comes after the first ones, and then watches its health."""
        turn = self.turn() if replica.turn_gpus else nullcontext()
        try:
            async with turn:
                await replica.start(self._service)
        except RunError as error:
            self.replace_failed_replica(replica.actor, error)
            return
        self._update_stats()
        self._stats.start_s = time.monotonic() - replica.launched_at
        self._stats.has_start_failed = False
        replica.state = "loaded" if self._service.needs_weights else "serving"
        is_replacement = replica.retries is not None
        if is_replacement:
            say(f"{self._service.role} has been replaced.")
        await self._watch(replica)

    async def _watch(self, replica: Replica) -> None:
        """Checks the replica's health again and again, and replaces the replica once a check fails."""
        error = await until_unhealthy(replica.check_health)
        self.replace_failed_replica(replica.actor, error)

    async def _ping(self, replica: Replica) -> None:
        """Replaces the replica unless its actor answers."""
        try:
            await replica.wait_for_node(timeout_key="health_s")  # This call needs no loaded model.
        except RunError as error:
            self.replace_failed_replica(replica.actor, error)

    async def _leave(self, replica: Replica) -> None:
        """Ends a replica that is no longer needed, once it has answered the requests that it had."""
        if replica in self._drain_refs:
            with suppress(RunError):  # If it has died or frozen meanwhile, it is ended all the same.
                await replica.wait(self._drain_refs[replica], "episode_s", progress=replica.actor.progress.remote)
            await asyncio.sleep(LEAVING_GRACE_S)
        self._end(replica)

    def _give_up(self, replica: Replica, cause: RunError) -> None:
        """Ends the replica with no replacement. If it was the last, `serving_replicas` raises from then on."""
        self._stats.has_start_failed = True
        self._end(replica)
        if self._staying_replicas():
            say(f"{first_sentence(cause)} The run goes on without that replica.")
        else:
            self._error = RunError(f"No replacement came to serve, and recovery.retries are spent. {cause}")

    def _end(self, replica: Replica) -> None:
        """Kills the replica's actor, and forgets the replica."""
        self._update_stats()
        replica.stop()
        # Roles may also take turns on CPUs, with no GPU to free.
        if any(shared.device_id for shared in replica.turn_gpus):
            self._gpus_free_at = time.monotonic() + GPU_RELEASE_S
        # These are new lists, as a caller may be looping over the old ones.
        self._replicas = _without(self._replicas, replica)
        self._connected_to_learner = _without(self._connected_to_learner, replica)
        self._being_synced = _without(self._being_synced, replica)
        self._drain_refs.pop(replica, None)
        if replica in self._tasks:
            self._tasks.pop(replica).cancel()


def _without(replicas: list[Replica], unwanted: Replica) -> list[Replica]:
    return [replica for replica in replicas if replica is not unwanted]

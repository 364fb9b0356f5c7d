"""The caller's side of a pool. Each request goes straight to one replica, and again to another if that one fails."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from raylrl.cluster.nodes import is_node_lost
from raylrl.cluster.replica import Replica
from raylrl.cluster.waiting import RetryBudget
from raylrl.config.settings import Settings
from raylrl.errors import (
    CallFailed,
    ReplicaFailure,
    ReplicaLeaving,
    RoleException,
    RoleFailure,
    RoleTimeout,
    RunError,
)
from raylrl.records import Span

POLL_S = 0.05


@dataclass
class Affinity:
    """Requests that share one of these go to the same replica, for as long as that serves."""

    actor: Any = None


class BusyTime:
    """A context manager around each request to one replica. It records when at least one was in flight."""

    def __init__(self) -> None:
        self._requests, self._since = 0, 0.0
        self._spans: list[Span] = []

    def __enter__(self) -> None:
        self._since = self._since if self._requests else time.time()
        self._requests += 1

    def __exit__(self, *exception: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._spans.append((self._since, time.time()))

    def take(self) -> list[Span]:
        """The spans since the last call of this method. One that is still open is cut here."""
        spans, self._spans, now = self._spans, [], time.time()
        if self._requests:
            spans.append((self._since, now))
            self._since = now
        return spans


class Balancer:
    def __init__(
        self,
        serving: Callable[[], Sequence[Replica]],
        report_failure: Callable[[Any, RunError], None],
        settings: Settings,
        *,
        tries: int = 2,
    ) -> None:
        """`serving` and `report_failure` lead to the pool's `serving` and `fail`.

        A request fails once `tries` replicas have died under it.
        """
        self._serving, self._report_failure, self._settings, self._tries = serving, report_failure, settings, tries
        self._loads: Counter[Any] = Counter()
        self._busy: dict[int, BusyTime] = defaultdict(BusyTime)
        self._avoided: set[Any] = set()  # Actors that have failed or left, which `serving` may still list.
        self._is_node_lost: dict[Any, asyncio.Task[bool]] = {}

    def busy_spans(self) -> dict[int, list[Span]]:
        """By replica number, since the last call of this method."""
        return {number: it.take() for number, it in self._busy.items()}

    async def call(
        self,
        method: str,
        arguments: tuple[Any, ...],
        *,
        load: int = 1,
        affinity: Affinity | None = None,
        timeout_key: str = "episode_s",
        request: str = "",
    ) -> Any:
        """`load` is the request's size, in any unit that the pool's requests share. `request` names it in errors."""
        retries = RetryBudget(self._tries - 1, self._settings.recovery.node_retries)
        while True:
            replica = await self._choose(affinity or Affinity())
            try:
                return await self._send(replica, method, arguments, load, timeout_key, request)
            except ReplicaLeaving:
                self._avoided.add(replica.actor)
            except RoleFailure as error:
                if error.role != replica.role:  # The replica only passes on the failure of a role that it called.
                    raise
                if isinstance(error, RoleTimeout | RoleException) and await _is_healthy(replica):
                    raise CallFailed(str(error)) from None
                if not retries.spend(is_node_lost=await asyncio.shield(self._give_up_on(replica, error))):
                    raise ReplicaFailure(str(error)) from None

    async def _choose(self, affinity: Affinity) -> Replica:
        while not (replicas := [it for it in self._serving() if it.actor not in self._avoided]):
            await asyncio.sleep(POLL_S)
        # Each caller knows only its own load, so each breaks ties from another place in the list.
        first = os.getpid() % len(replicas)
        chosen = min(
            replicas[first:] + replicas[:first], key=lambda it: (it.actor != affinity.actor, self._loads[it.actor])
        )
        affinity.actor = chosen.actor
        return chosen

    async def _send(
        self, replica: Replica, method: str, arguments: tuple[Any, ...], load: int, timeout_key: str, request: str
    ) -> Any:
        work = replica.actor.serve.remote(method, *arguments)
        self._loads[replica.actor] += load
        try:
            with self._busy[replica.number]:
                return await replica.wait(work, timeout_key, request, replica.actor.progress.remote)
        except (RoleTimeout, asyncio.CancelledError):  # Or the replica would go on working for nobody.
            ray.cancel(work)
            raise
        finally:
            self._loads[replica.actor] -= load

    def _give_up_on(self, replica: Replica, cause: RunError) -> asyncio.Task[bool]:
        """The task tells whether the replica's whole node is gone. All of its requests share that one check."""
        if replica.actor not in self._is_node_lost:
            self._avoided.add(replica.actor)
            self._report_failure(replica.actor, cause)
            self._is_node_lost[replica.actor] = asyncio.create_task(is_node_lost(replica.node))
        return self._is_node_lost[replica.actor]


async def _is_healthy(replica: Replica) -> bool:
    try:
        await replica.check_health()
    except RunError:
        return False
    return True

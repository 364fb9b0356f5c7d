"""A rollout worker's view of the pools. It calls their replicas directly, so a request is one RPC.

In each heartbeat the driver sends the worker a `Roster`, and gets a `WorkerReport` back. That is how a worker
learns who serves, and how a pool learns that it is needed, how busy it is, and that a replica has failed.
"""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from raylrl.cluster.balancer import POLL_S, Affinity, Balancer
from raylrl.cluster.replica import Replica
from raylrl.cluster.waiting import stalls
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.records import BusySpans

Roster = dict[str, list[Replica] | Exception | None]
"""By pool: the replicas that serve, or why none ever will, or None for a reward model that is not trained yet."""


@dataclass
class WorkerReport:
    """`demand`, `waiting` and `stalls` are of this moment. The rest is what has happened since the last report."""

    demand: Counter[str] = field(default_factory=Counter)
    """By pool, the slots that the worker's requests fill or wait for."""
    waiting: set[tuple[str, int]] = field(default_factory=set)
    """The pool and the RL step of each of those requests."""
    stalls: list[str] = field(default_factory=list)
    failures: list[tuple[str, Any, RunError]] = field(default_factory=list)
    """The pool, the actor and the cause, for each replica that has failed."""
    calls: Counter[str] = field(default_factory=Counter)
    call_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    judge_tokens: int = 0
    busy: BusySpans = field(default_factory=dict)


class PoolClient:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._roster: Roster = {}
        self._roster_version = -1
        self._balancers: dict[str, Balancer] = {}
        self._demand: Counter[str] = Counter()
        self._waiting: Counter[tuple[str, int]] = Counter()
        self._report = WorkerReport()
        self._calls_ended = 0

    def progress(self) -> float:
        """The value changes all the while that a request is in flight, as each has a deadline of its own."""
        return time.monotonic() if self._demand.total() else self._calls_ended

    def heartbeat(self, version: int, roster: Roster | None, with_busy_spans: bool) -> WorkerReport:
        """`roster` is None if it has not changed. Its version tells a late one from a newer."""
        if roster is not None and version > self._roster_version:
            self._roster, self._roster_version = roster, version
        report, self._report = self._report, WorkerReport()
        report.demand, report.stalls = +self._demand, stalls(self._settings.timeouts.stall_s)
        self._waiting = +self._waiting
        report.waiting = set(self._waiting)
        if with_busy_spans:
            report.busy = {name: it.busy_spans() for name, it in self._balancers.items()}
        return report

    def count_judge_tokens(self, tokens: int) -> None:
        """They go toward `budget.judge_tokens`."""
        self._report.judge_tokens += tokens

    async def call(
        self,
        pool: str,
        method: str,
        arguments: tuple[Any, ...],
        *,
        load: int,
        slots: int,
        affinity: Affinity | None,
        request: str,
        step: int,
    ) -> Any:
        """Returns None if `pool` is a reward model that is not trained yet."""
        self._demand[pool] += slots
        self._waiting[pool, step] += 1
        started = time.monotonic()
        try:
            while pool not in self._roster:  # The driver starts a pool when it sees demand for it.
                await asyncio.sleep(POLL_S)
            if self._roster[pool] is None:
                return None
            return await self._balancer(pool).call(method, arguments, load=load, affinity=affinity, request=request)
        finally:
            self._demand[pool] -= slots
            self._waiting[pool, step] -= 1
            self._calls_ended += 1
            self._report.calls[pool] += 1
            self._report.call_seconds[pool] += time.monotonic() - started

    def _balancer(self, pool: str) -> Balancer:
        def serving() -> list[Replica]:
            if isinstance(entry := self._roster.get(pool), Exception):
                raise entry
            return entry or []

        def report_failure(actor: Any, cause: RunError) -> None:
            self._report.failures.append((pool, actor, cause))

        if pool not in self._balancers:
            self._balancers[pool] = Balancer(serving, report_failure, self._settings)
        return self._balancers[pool]

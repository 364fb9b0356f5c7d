"""The driver's regular exchange with its rollout workers.

Workers call the replicas of a pool directly, where a pool is the replicas that serve one model or the sandbox. So in
each heartbeat, the driver sends each worker the "roster" of the replicas that serve. The worker's report then says what
it waits for, which replicas have failed, and what it has spent.

A "frozen" model is any model that is not being trained, such as a judge. The tokens of all such models count as
"judge tokens", which the run's budget may limit.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from contextlib import suppress

from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica
from raylrl.cluster.resources import pool_name_in_metrics
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.records import BusySpans
from raylrl.report.prometheus import PrometheusPoolMetrics
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.pool_client import Roster, WorkerReport
from raylrl.rollout.worker import RolloutWorker

HEARTBEAT_EVERY_S = 0.2
HEARTBEAT_WAIT_S = 0.5  # A worker whose task blocks its event loop must not hold up the driver for longer.


class Heartbeats:
    """The driver's side of the exchange. It keeps each worker's latest report, and passes the news on to the pools."""

    def __init__(self, pools: ModelPools, settings: Settings) -> None:
        self._pools = pools
        self._settings = settings
        self._latest_report_by_worker: dict[Replica, WorkerReport] = {}
        self._sent_roster_by_worker: dict[Replica, Roster | None] = {}
        self._roster_versions = itertools.count()
        self._exchanges: set[asyncio.Task[None]] = set()
        self._busy_spans = _no_busy_spans()
        self._frozen_model_tokens = 0
        self._prometheus = PrometheusPoolMetrics()

    def start(self, workers: Pool) -> None:
        """Starts to exchange heartbeats with the rollout workers, in the background."""
        self._workers = workers
        self._background_task = asyncio.create_task(self._beat_for_ever())

    def stop(self) -> None:
        self._background_task.cancel()
        for exchange in self._exchanges:
            exchange.cancel()

    def raise_if_failed(self) -> None:
        """Raises the error that has ended the heartbeats, if one has."""
        if self._background_task.done():
            self._background_task.result()

    def describe_stalls(self) -> list[str]:
        """Returns a line for the user on each wait in a worker that has lasted too long, without repeats."""
        lines = []
        for report in self._latest_report_by_worker.values():
            lines += report.stalls
        return list(dict.fromkeys(lines))

    def take_frozen_model_tokens(self) -> int:
        """Returns the tokens that frozen models have read and written since the last call of this method."""
        tokens = self._frozen_model_tokens
        self._frozen_model_tokens = 0
        return tokens

    async def take_busy_spans(self) -> BusySpans:
        """Returns when each replica had a request in flight from any worker, since the last call of this method."""
        await self.beat(with_busy_spans=True)
        reported_spans = self._busy_spans
        self._busy_spans = _no_busy_spans()
        spans_by_pool: BusySpans = {}
        for name, pool in self._pools.running.items():
            # A "leaving" replica is being removed, and takes no more requests.
            replica_numbers = [replica.number for replica in pool.replicas_in_state("serving", "leaving")]
            name_in_metrics = pool_name_in_metrics(name)
            spans_by_pool[name_in_metrics] = {number: reported_spans[name][number] for number in replica_numbers}
        return spans_by_pool

    async def beat(self, *, with_busy_spans: bool = False) -> None:
        """Exchanges one heartbeat with every worker at once, and then tells each pool how much is asked of it.

        An exchange that is slow goes on in the background. That worker's previous report stands until it ends.
        """
        workers = self._workers.replicas_in_state("serving")
        self._forget_all_but(workers)
        exchanges = []
        for worker in workers:
            exchanges.append(asyncio.create_task(self._exchange_with(worker, with_busy_spans)))
        for client in self._remote_clients():
            exchanges.append(asyncio.create_task(self._collect_tokens_of(client)))
        if exchanges:
            unfinished_exchanges = {exchange for exchange in self._exchanges if not exchange.done()}
            self._exchanges = unfinished_exchanges | set(exchanges)
            finished_exchanges, _ = await asyncio.wait(exchanges, timeout=HEARTBEAT_WAIT_S)
            for exchange in finished_exchanges:
                exchange.result()  # This raises any error that the exchange met.

        demand: Counter[str] = Counter()
        for report in self._latest_report_by_worker.values():
            demand += report.slots_by_pool  # A slot is one sequence, program or call that is running or waiting.
        self._pools.set_demand(demand)

    async def _beat_for_ever(self) -> None:
        while True:
            await self.beat()
            waiting_pools_and_steps: set[tuple[str, int]] = set()
            for report in self._latest_report_by_worker.values():
                waiting_pools_and_steps |= report.waiting_pools_and_steps
            # Where pools share GPUs and only one is awake at a time, this wakes the pool that is needed first.
            self._pools.offer_turn(waiting_pools_and_steps)
            for name, pool in self._pools.running.items():
                stats = pool.stats()
                self._prometheus.set_gauges(name, serving=stats.serving, coming=stats.pending, demand=pool.demand)
            await asyncio.sleep(HEARTBEAT_EVERY_S)

    def _forget_all_but(self, workers: list[Replica]) -> None:
        """Drops what is known of any worker that has gone, so that its demand does not count."""
        reports = self._latest_report_by_worker
        self._latest_report_by_worker = {worker: reports.get(worker, WorkerReport()) for worker in workers}
        self._sent_roster_by_worker = {worker: self._sent_roster_by_worker.get(worker) for worker in workers}

    def _remote_clients(self) -> list[Replica]:
        """Returns the actors that call the models which are behind a URL."""
        models = self._settings.models
        clients = []
        for name, pool in self._pools.running.items():
            if name in models and models[name].url:
                clients += pool.replicas_in_state("serving")
        return clients

    async def _exchange_with(self, worker: Replica, with_busy_spans: bool) -> None:
        """Sends the worker the roster, if that has changed, and acts on the worker's report."""
        # A stub forwards each method call to the actor, here with the deadline timeouts.health_s.
        stub: RolloutWorker = worker.stub(timeout_key="health_s")
        roster = self._pools.roster()
        changed_roster = None if roster == self._sent_roster_by_worker.get(worker) else roster
        self._sent_roster_by_worker[worker] = roster
        try:
            # Heartbeats may arrive out of order. The rising version lets the worker ignore an outdated roster.
            report = await stub.heartbeat(next(self._roster_versions), changed_roster, with_busy_spans)
        except RunError:
            # If the worker has failed, its health check will replace it. If the worker was only unreachable, the next
            # heartbeat must send the roster again.
            self._sent_roster_by_worker[worker] = None
            return

        self._latest_report_by_worker[worker] = report
        self._frozen_model_tokens += report.judge_tokens
        for failure in report.failures:
            if failure.pool in self._pools.running:
                self._pools.running[failure.pool].replace_failed_replica(failure.actor, failure.cause)
        for name, calls in report.calls.items():
            self._prometheus.add_calls(name, calls, report.call_seconds[name])
        for name, spans_by_replica in report.busy_spans.items():
            for number, spans in spans_by_replica.items():
                self._busy_spans[name][number] += spans

    async def _collect_tokens_of(self, client: Replica) -> None:
        """Adds the tokens that a remote model has read and written, from the actor that calls its URL.

        That actor counts them, and not the workers, since a call is billed even if the worker that made it has died.
        """
        with suppress(RunError):
            tokens = await client.stub(timeout_key="health_s").pop_tokens_used()
            self._frozen_model_tokens += tokens


def _no_busy_spans() -> BusySpans:
    """Returns a table that has an empty list of spans for any pool and any replica number."""
    return defaultdict(lambda: defaultdict(list))

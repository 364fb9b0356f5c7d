"""The driver's handle on the rollout side: the workers that run the task, and the pools of the models that it calls."""

import asyncio
import gc
import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, cast

from raylrl.cluster.autoscaler import Autoscaler
from raylrl.cluster.balancer import Balancer
from raylrl.cluster.jobs import model_credentials
from raylrl.cluster.nodes import Inventory, live_nodes
from raylrl.cluster.placement import hardest_first, wait_for_room
from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica, Service, Stub
from raylrl.cluster.resources import SANDBOX, Resources, pool_label, worker_resources
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.models import ModelSettings
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.errors import RoleFailure, RunError
from raylrl.records import UNAPPLIED, BusySpans, Episode, Row
from raylrl.report.prometheus import PoolMetrics
from raylrl.rollout.episode import NO_STEP
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.pool_client import Roster, WorkerReport
from raylrl.rollout.row_retries import RowRetries
from raylrl.rollout.worker import OBJECTS_PER_COLLECTION, Given, RolloutWorker
from raylrl.tasks.job import Job

HEARTBEAT_EVERY_S = 0.2
FREED_ROOM_S = 60  # For Ray to free what a failed learner held.
HEARTBEAT_WAIT_S = 0.5  # A worker whose task blocks its event loop must not hold up the driver.


class Rollouts:
    """An async context manager. The engines of `trained` models serve only weights that a learner has sent.

    A training run brings its own pools, which may outlast this. A row that keeps failing is then set aside.
    """

    def __init__(self, job: Job, trained: Collection[str] = (), *, pools_of_run: ModelPools | None = None) -> None:
        self.job, self._is_training = job, pools_of_run is not None
        self.pools = pools_of_run or ModelPools(job, trained)
        self.scaling = Autoscaler(job.settings, self.pools.running)
        self.outages = OutageWatch(job.settings)
        self.steps: int | None = None
        """The run's RL steps in all, for `ctx.steps`, once its rows are known."""
        self._retries = RowRetries(job.settings.recovery, self.outages)
        self._slots = asyncio.Semaphore(job.settings.rollout.concurrency)
        self._reports: dict[Replica, WorkerReport] = {}
        self._rosters_sent: dict[Replica, Roster | None] = {}
        self._roster_versions = itertools.count()
        self._heartbeats: set[asyncio.Task[None]] = set()
        self._busy: BusySpans = defaultdict(lambda: defaultdict(list))
        self._judge_tokens = 0
        self._unapplied_said: set[str] = set()
        self._prometheus = PoolMetrics()

    async def __aenter__(self) -> Self:
        self._gc_threshold = gc.get_threshold()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        settings, path = self.job.settings, "raylrl.rollout.worker:RolloutWorker"
        service = Service(
            "A rollout worker", path, (self.job.spec,), worker_resources(settings), model_credentials(settings)
        )
        self._workers = Pool(service, settings.rollout.workers, settings)
        self._balancer = Balancer(self._workers.serving, self._workers.fail, settings, tries=1)
        self._beating = asyncio.create_task(self._keep_beating())
        try:
            await self._workers.started()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in (self._beating, *self._heartbeats):
            task.cancel()
        gc.set_threshold(*self._gc_threshold)
        self._workers.stop()
        if not self._is_training:
            self.pools.stop_all()

    # The task's methods, each on one row in a worker.

    async def rollout(self, item: Item, episode_id: str, step: int = NO_STEP) -> Episode:
        return await self._episode(self._worker(item).rollout(item, episode_id, self.steps, step), item, episode_id)

    async def evaluate(self, item: Item, episode_id: str) -> Episode:
        return await self._episode(self._worker(item).evaluate(item, episode_id, self.steps), item, episode_id)

    async def score(self, item: Item, given: Given, episode_id: str = "", is_eval: bool = False) -> Given:
        return await self._worker(item).score(item, given, episode_id, is_eval)

    async def try_reward(self, item: Item, given: Given) -> Given:
        """It is not tried again, as its failure is its answer."""
        return await cast(RolloutWorker, Stub(self._balancer.call)).try_reward(item, given)

    async def preferences(self, item: Item, episode_id: str) -> list[tuple[str, str]]:
        return await self._worker(item).preferences(item, episode_id)

    async def prepare(self, item: Item) -> tuple[list[Row], Counter[str]]:
        return await self._worker(item, timeout_key="prepare_s").prepare(item)

    async def ping_model(self, name: str) -> str | None:
        """Sends the model a trial prompt. Returns why it does not answer, if it does not."""
        return await cast(RolloutWorker, Stub(self._balancer.call)).ping_model(name)

    def _worker(self, item: Item, timeout_key: str = "episode_s") -> RolloutWorker:
        """Its methods run on the least loaded worker, and again if that fails."""

        async def send(method: str, arguments: tuple[Any, ...]) -> Any:
            request = f"{method} of row {item.id}"
            async with self._slots:
                return await self._retries.until_done(
                    lambda: self._balancer.call(method, arguments, timeout_key=timeout_key, request=request)
                )

        return cast(RolloutWorker, Stub(send))

    async def _episode(self, work: Awaitable[Episode], item: Item, episode_id: str) -> Episode:
        episode = await (self._retries.unless_set_aside(work, item, episode_id) if self._is_training else work)
        self._say_unapplied(episode)
        return episode

    def _say_unapplied(self, episode: Episode) -> None:
        """Names each field of an agent's requests once, whichever workers saw it."""
        fields = {key.removeprefix(UNAPPLIED) for key in episode.counts if key.startswith(UNAPPLIED)}
        if new := fields - self._unapplied_said:
            self._unapplied_said |= new
            names = ", ".join(sorted(new))
            say(f"The endpoint does not apply these fields of the agent's requests: {names}. The run's sampling holds.")

    # Starting and stopping models.

    async def place(
        self, resources: Sequence[Resources], learners: Mapping[str, Callable[[], Awaitable[None]]] | None = None
    ) -> None:
        """Gets every role its nodes, the hardest to place first. `learners` has each learner group's own `place`.

        Left to race, a role that could go anywhere would take the only node that suits another.
        """
        running = self.pools.running  # Preparing the rows may have started some, before there was a learner.
        for pool in running.values():  # A replica that is still starting may have taken a failed learner's room.
            pool.resize(max(pool.min_size, len(pool.in_state("serving")) if self.pools.are_kept else 0))
        if not self.pools.are_kept and any(it.is_selective and it.pool not in running for it in resources):
            for name in [it.pool for it in resources if it.pool and not it.is_selective]:
                await self.stop(name)
        await self.pools.cards.held()
        waiting = [it for it in resources if it.learner or (it.pool and it.pool not in running)]
        await self._wait_for_room(waiting)
        if sum("CPU" in node.resources for node in live_nodes()) < 2:
            return
        for role in hardest_first([it for it in waiting if it.goes_early], Inventory(live_nodes())):
            if role.pool and (placed := self.pools.get(role.pool)):
                await placed.placed()
            elif learners and role.learner and role.learner in learners:
                await learners[role.learner]()

    async def _wait_for_room(self, resources: Sequence[Resources]) -> None:
        if not self.pools.are_kept:
            return await wait_for_room(resources, self.job.settings.timeouts.start_s)
        try:
            await wait_for_room(resources, FREED_ROOM_S)
        except RunError:
            raise RoleFailure("The learners no longer fit beside the roles that stayed up.") from None

    async def start(self, name: str) -> list[Replica]:
        """Starts one pool now, and not on first use. Returns its replicas once they have loaded."""
        if self.job.settings.takes_turns(name):
            await self.pools.cards.held()
        replicas = await pool.started() if (pool := self.pools.get(name)) else []
        await self._heartbeat()
        return replicas

    async def start_all(self) -> None:
        """Starts all that the task says it needs, side by side."""
        job, settings = self.job, self.job.settings
        targets = list(dict.fromkeys(map(settings.target_of, job.served_models())))
        tokenized = [name for name in targets if settings.models[name].is_hosted and name not in job.scorers]
        chats = pickle.dumps({name: job.chat(name) for name in tokenized})
        workers: list[RolloutWorker] = [it.stub("start_s") for it in self._workers.serving()]
        pools = map(self.start, targets + [SANDBOX] * job.uses_sandbox)
        await gather_or_cancel([*(it.adopt_chats(chats) for it in workers), *pools])

    async def stop(self, name: str) -> None:
        """Call it with no request in flight. The pool starts again on its next use."""
        self.pools.stop(name)
        await self._heartbeat()

    async def set_model(self, name: str, model: ModelSettings) -> None:
        """Between stages, with no request in flight: the model's next replicas start from other weights."""
        self.pools.set_model(name, model)
        await self._heartbeat()

    # What the workers report.

    def check(self) -> None:
        """Raises if a pool has no replica left, or if a judge has been down for too long. Call it regularly."""
        for pool in self.pools.running.values():
            pool.serving()
        self.pools.cards.check()
        if self._beating.done():
            self._beating.result()
        outages = {name: pool.outage for name, pool in self.pools.running.items() if pool.outage}
        self.outages.observe(outages, self.job.task.policies)

    @property
    def gpus(self) -> float:
        return self.pools.cards.gpus + sum(pool.gpus for pool in self.pools.running.values())

    def stalls(self) -> list[str]:
        return list(dict.fromkeys(line for report in self._reports.values() for line in report.stalls))

    def take_judge_tokens(self) -> int:
        """The tokens that frozen models have read and written since the last call of this method."""
        tokens, self._judge_tokens = self._judge_tokens, 0
        return tokens

    async def busy_spans(self) -> BusySpans:
        """When each replica had a request in flight from any worker, since the last call of this method."""
        self._balancer.busy_spans()  # Discards the rollout workers' own spans, which say nothing.
        await self._heartbeat(with_busy_spans=True)
        busy, self._busy = self._busy, defaultdict(lambda: defaultdict(list))
        return {
            pool_label(name): {it.number: busy[name][it.number] for it in pool.in_state("serving", "leaving")}
            for name, pool in self.pools.running.items()
        }

    async def _keep_beating(self) -> None:
        while True:
            await self._heartbeat()
            self.pools.offer_turn({it for report in self._reports.values() for it in report.waiting})
            for name, pool in self.pools.running.items():
                stats = pool.stats()
                self._prometheus.show(name, serving=stats.serving, coming=stats.coming, demand=pool.demand)
            await asyncio.sleep(HEARTBEAT_EVERY_S)

    async def _heartbeat(self, *, with_busy_spans: bool = False) -> None:
        """Tells each worker who serves, and acts on the reports that come back."""
        workers = self._workers.in_state("serving")
        self._reports = {it: self._reports.get(it, WorkerReport()) for it in workers}
        self._rosters_sent = {it: self._rosters_sent.get(it) for it in workers}
        models, running = self.job.settings.models, self.pools.running
        clients = [
            it for name in running if name in models and models[name].url for it in running[name].in_state("serving")
        ]
        work = [*(self._heartbeat_with(it, with_busy_spans) for it in workers), *map(self._count_tokens_of, clients)]
        if tasks := list(map(asyncio.create_task, work)):
            self._heartbeats = {it for it in self._heartbeats if not it.done()} | set(tasks)
            for task in (await asyncio.wait(tasks, timeout=HEARTBEAT_WAIT_S))[0]:
                task.result()
        self.pools.set_demand(sum((it.demand for it in self._reports.values()), Counter[str]()))

    async def _heartbeat_with(self, replica: Replica, with_busy_spans: bool) -> None:
        worker: RolloutWorker = replica.stub("health_s")
        roster = self.pools.roster()
        changed = None if roster == self._rosters_sent.get(replica) else roster
        self._rosters_sent[replica] = roster
        try:
            report = await worker.heartbeat(next(self._roster_versions), changed, with_busy_spans)
        except RunError:  # Its health check deals with a failure. If it was only unreachable, it gets the roster again.
            self._rosters_sent[replica] = None
            return
        self._reports[replica] = report
        self._judge_tokens += report.judge_tokens
        for name, actor, cause in (it for it in report.failures if it[0] in self.pools.running):
            self.pools.running[name].fail(actor, cause)
        for name, calls in report.calls.items():
            self._prometheus.add_calls(name, calls, report.call_seconds[name])
        for name, by_replica in report.busy.items():
            for number, spans in by_replica.items():
                self._busy[name][number] += spans

    async def _count_tokens_of(self, client: Replica) -> None:
        """A remote model's client counts its own, as a call is billed even if the worker that made it has died."""
        with suppress(RunError):
            tokens = await client.stub("health_s").take_tokens()
            self._judge_tokens += tokens

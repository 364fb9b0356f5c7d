"""The driver's hold on the rollout side: workers that run the task, and the router to its models."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, Self

import ray

from raylrl.config.models import ModelSettings
from raylrl.data.rows import Item
from raylrl.job import Job
from raylrl.records import Episode, Reply, Row
from raylrl.rollout.pool import Pool, Service
from raylrl.rollout.tools import SANDBOX
from raylrl.waiting import all_of, within


class Rollouts:
    """An async context manager. The engines of `trained` models serve only weights that a learner has sent."""

    def __init__(self, job: Job, trained: Collection[str] = ()) -> None:
        self._job = job
        settings, home = job.settings, ray.get_runtime_context().get_node_id()
        arguments = settings.shared(), tuple(trained), job.task.scorers, job.api_keys(), job.task.reward_model, home
        self._router = Pool(Service("The router", "raylrl.rollout.router:Router", arguments), 1, settings.timeouts)
        arguments_of_worker = job.spec, self._router.handles[0]
        worker = Service("A rollout worker", "raylrl.rollout.worker:RolloutWorker", arguments_of_worker)
        self._workers = Pool(worker, settings.rollout.workers, settings.timeouts)
        self._slots = asyncio.Semaphore(settings.rollout.concurrency)

    async def __aenter__(self) -> Self:
        try:
            await all_of([self._router.start(), self._workers.start()])
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._workers.stop()
        self._router.stop()  # Its pools end with it, as it owns them.

    async def open(self, names: Iterable[str]) -> None:
        """Starts models now, side by side, instead of on first use."""
        settings, scorers = self._job.settings, self._job.task.scorers
        targets = list(dict.fromkeys(map(settings.target_of, names)))
        tokenized = [name for name in targets if settings.models[name].is_hosted and name not in scorers]
        await all_of([self._workers.call_all("load_tokenizers", tokenized), *map(self.replicas, targets)])

    async def open_all(self) -> None:
        """Starts all that the task says it needs."""
        task = self._job.task
        sandbox = [self.replicas(SANDBOX)] if task.uses_sandbox else []
        await all_of([self.open([*task.policies, *task.frozen_models()]), *sandbox])

    async def replace(self, name: str, model: ModelSettings) -> None:
        await self._router.call("replace", name, model)

    async def replicas(self, name: str) -> list[Any]:
        timeout_s = 2 * self._job.settings.timeouts.start_s  # The pool's own deadline comes first, and says more.
        opened = self._router.handles[0].call.remote("open", name)
        return list(await within(timeout_s, opened, role="The router", setting="timeouts.start_s"))

    async def rollout(self, item: Item, episode_id: str) -> Episode:
        return await self._call("rollout", item, episode_id)

    async def evaluate(self, item: Item, episode_id: str) -> Episode:
        return await self._call("evaluate", item, episode_id)

    async def score(self, item: Item, given: dict[str, list[Reply]]) -> dict[str, list[Reply]]:
        return await self._call("score", item, given)

    async def preferences(self, item: Item, episode_id: str) -> list[tuple[str, str]]:
        return await self._call("preferences", item, episode_id)

    async def prepare(self, item: Item) -> tuple[list[Row], Counter[str]]:
        return await self._call("prepare", item, deadline="prepare_s")

    async def _call(self, method: str, *arguments: Any, deadline: str = "episode_s") -> Any:
        async with self._slots:
            return await self._workers.call(method, *arguments, deadline=deadline)

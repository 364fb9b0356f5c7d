"""The driver's hold on the rollout side: workers that run the task, and the router to its models."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self

from raylrl.cluster.claims import SANDBOX, rollout_claim
from raylrl.cluster.keys import keys_for_models
from raylrl.config.models import ModelSettings
from raylrl.data.rows import Item
from raylrl.job import Job
from raylrl.records import Episode, Reply, Row
from raylrl.rollout.pool import Pool, Service
from raylrl.rollout.scaling import Scaling
from raylrl.rollout.services import Services
from raylrl.waiting import all_of, within


class Rollouts:
    """An async context manager. The engines of `trained` models serve only weights that a learner has sent."""

    def __init__(self, job: Job, trained: Collection[str] = ()) -> None:
        self._job = job
        settings, keys = job.settings, keys_for_models(job.settings)
        arguments = (
            settings.shared(),
            Services(tuple(trained), job.task.scorers, job.api_keys(), keys),
            job.task.reward_model,
        )
        router = Service("The router", "raylrl.rollout.router:Router", arguments, keys=keys)
        self._router = Pool(router, 1, settings.timeouts)
        path, claim = "raylrl.rollout.worker:RolloutWorker", rollout_claim(settings)
        worker = Service("A rollout worker", path, (job.spec, self._router.handles[0]), claim, keys)
        self._workers = Pool(worker, settings.rollout.workers, settings.timeouts)
        self.scaling = Scaling(settings, self._router)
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

    async def shrink_to_least(self) -> list[str]:
        """Returns the pools that are running."""
        return list(await self._router.call("shrink_to_least"))

    async def stop(self, name: str) -> None:
        """With no call in flight. It starts again on its next use."""
        await self._router.call("stop", name)

    async def place(self, name: str) -> None:
        await self._starting("place", name)

    async def replicas(self, name: str) -> list[Any]:
        return list(await self._starting("open", name))

    async def wants_sync(self) -> bool:
        """Whether an engine of a policy waits to join, or to leave."""
        return bool(await self._router.call("wants_sync"))

    @asynccontextmanager
    async def syncing(self, name: str) -> AsyncIterator[list[Any]]:
        """The engines that are to get new weights. Once they have, newcomers serve and leavers go."""
        yield await self._router.call("begin_sync", name)
        await self._router.call("end_sync", name)

    async def greet(self, name: str) -> str | None:
        """Why the model does not answer, if it does not."""
        return await self._call("greet", name)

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

    async def _starting(self, method: str, name: str) -> Any:
        timeout_s = 2 * self._job.settings.timeouts.start_s  # The pool's own deadline comes first, and says more.
        work = self._router.handles[0].call.remote(method, name)
        return await within(timeout_s, work, role="The router", setting="timeouts.start_s")

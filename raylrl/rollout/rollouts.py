"""The driver's hold on the rollout side: workers that run the task, and the router to its models."""

import asyncio
import pickle
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, Self

from raylrl.cluster.claims import SANDBOX, rollout_claim
from raylrl.cluster.keys import keys_for_models
from raylrl.config.models import ModelSettings
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.job import Job
from raylrl.records import BusySpans, Episode, Reply, Row
from raylrl.rollout.attempts import Attempts
from raylrl.rollout.member import Member, Service
from raylrl.rollout.pool import Pool
from raylrl.rollout.router import Status
from raylrl.rollout.scaling import Scaling
from raylrl.rollout.services import Services
from raylrl.waiting import all_of


class Rollouts:
    """An async context manager. The engines of `trained` models serve only weights that a learner has sent.

    If it `is_training`, calls wait out a judge's outage, and a row that keeps failing is set aside.
    """

    def __init__(self, job: Job, trained: Collection[str] = (), *, is_training: bool = False) -> None:
        self._job, self._is_training = job, is_training
        settings, keys = job.settings, keys_for_models(job.settings)
        arguments = (
            settings.shared(),
            Services(tuple(trained), job.task.scorers, job.api_keys(), keys, is_training),
            job.task.reward_model,
        )
        router = Service("The router", "raylrl.rollout.router:Router", arguments, keys=keys)
        self._router = Member(router, 0, settings.timeouts)
        path, claim = "raylrl.rollout.worker:RolloutWorker", rollout_claim(settings)
        worker = Service("A rollout worker", path, (job.spec, self._router.handle), claim, keys)
        self._workers = Pool(worker, settings.rollout.workers, settings, tries=1)
        self.steps: int | None = None
        """The run's, once its rows are known."""
        self._attempts = Attempts(settings.recovery)
        self.scaling = Scaling(settings, self.ask_router)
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
        self._router.end()  # Its pools end with it, as it owns them.

    async def ask_router(self, method: str, *arguments: Any, deadline: str = "episode_s") -> Any:
        return await self._router.call(method, arguments, load=0, deadline=deadline, request="")

    async def status(self) -> Status:
        status: Status = await self.ask_router("status", deadline="health_s")
        status.news, self._workers.news = status.news + self._workers.news, []
        if status.troubles:
            self._attempts.troubled_at = time.monotonic()
        return status

    async def busy_spans(self) -> BusySpans:
        """Since it was last asked."""
        self._workers.busy_spans()  # They mostly wait for the pools, so theirs say nothing, and must not pile up.
        return dict(await self.ask_router("busy_spans"))

    async def open(self, names: Iterable[str]) -> None:
        """Starts models now, side by side, instead of on first use."""
        settings, scorers = self._job.settings, self._job.task.scorers
        targets = list(dict.fromkeys(map(settings.target_of, names)))
        tokenized = [name for name in targets if settings.models[name].is_hosted and name not in scorers]
        chats = pickle.dumps({name: self._job.chat(name) for name in tokenized})
        await all_of([self._workers.call_all("adopt_chats", chats), *map(self.replicas, targets)])

    async def open_all(self) -> None:
        """Starts all that the task says it needs."""
        task = self._job.task
        sandbox = [self.replicas(SANDBOX)] if task.uses_sandbox else []
        await all_of([self.open([*task.policies, *task.frozen_models()]), *sandbox])

    async def replace(self, name: str, model: ModelSettings) -> None:
        await self.ask_router("replace", name, model)

    async def shrink_to_least(self) -> list[str]:
        """Returns the pools that are running."""
        return list(await self.ask_router("shrink_to_least"))

    async def stop(self, name: str) -> None:
        """With no call in flight. It starts again on its next use."""
        await self.ask_router("stop", name)

    async def place(self, name: str) -> None:
        await self.ask_router("place", name, deadline="start_s")

    async def replicas(self, name: str) -> list[Any]:
        return list(await self.ask_router("open", name, deadline="start_s"))

    async def unsynced(self) -> list[str]:
        return list(await self.ask_router("unsynced"))

    async def begin_sync(self, name: str) -> dict[Any, str]:
        """The engines that are to get new weights, and their nodes."""
        return dict(await self.ask_router("begin_sync", name))

    async def end_sync(self, name: str) -> None:
        """Newcomers now serve, and leavers go."""
        await self.ask_router("end_sync", name)

    async def evict(self, name: str, engine: Any, cause: RunError) -> None:
        await self.ask_router("evict", name, engine, cause)

    async def greet(self, name: str) -> str | None:
        """Why the model does not answer, if it does not."""
        return await self._workers.call("greet", name)

    async def rollout(self, item: Item, episode_id: str) -> Episode:
        return await self._episode("rollout", item, episode_id)

    async def evaluate(self, item: Item, episode_id: str) -> Episode:
        return await self._episode("evaluate", item, episode_id)

    async def score(self, item: Item, given: dict[str, list[Reply]]) -> dict[str, list[Reply]]:
        return await self._call("score", item, given)

    async def preferences(self, item: Item, episode_id: str) -> list[tuple[str, str]]:
        return await self._call("preferences", item, episode_id)

    async def prepare(self, item: Item) -> tuple[list[Row], Counter[str]]:
        return await self._call("prepare", item, deadline="prepare_s")

    async def _episode(self, method: str, item: Item, episode_id: str) -> Episode:
        work = self._call(method, item, episode_id, self.steps)
        return await (self._attempts.unless_set_aside(work, item, episode_id) if self._is_training else work)

    async def _call(self, method: str, item: Item, *arguments: Any, deadline: str = "episode_s") -> Any:
        async def attempt() -> Any:
            request = f"{method} of row {item.id}"
            return await self._workers.call(method, item, *arguments, deadline=deadline, request=request)

        async with self._slots:
            return await self._attempts.until_done(attempt)

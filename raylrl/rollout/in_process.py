"""Runs a task in the command's own process, for the commands that must answer in seconds."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, TypeVar

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import job_resources
from raylrl.imports import quick_imports
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.pool_client import PoolClient
from raylrl.tasks.job import Job

T = TypeVar("T")
HEARTBEAT_EVERY_S = 0.1


class LocalPools(PoolClient):
    """Each service is frozen, lives in this process, and starts on first use. No Ray is started."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.settings)
        self._job, self._services = job, dict[str, asyncio.Future[Any]]()

    async def call(self, pool: str, method: str, arguments: tuple[Any, ...], **routing: Any) -> Any:
        if pool == self._job.untrained_reward_model():
            return None
        if pool not in self._services:
            self._services[pool] = asyncio.ensure_future(self._start(pool))
        return await getattr(await self._services[pool], method)(*arguments)

    async def _start(self, pool: str) -> Any:
        recipe = ModelPools(self._job).service(pool)
        module, _, class_name = recipe.import_path.partition(":")
        with quick_imports():
            service = getattr(import_module(module), class_name)(*recipe.arguments)
        await service.start()
        return service


def run_with_pools(job: Job, used: Sequence[str], work: Callable[[PoolClient], Awaitable[T]]) -> T:
    """Gives `work` the models `used`: in this process if all are on CPUs or behind URLs, and else as Ray actors."""

    async def with_local_pools() -> T:
        return await work(LocalPools(job))

    async def with_actors() -> T:
        async with _client_of_actors(job) as client:
            return await work(client)

    models = (job.settings.models[it] for it in job.hosted([*used, *job.undeclared_models()]))
    if not any(it.gpus or it.engine_name == "vllm" for it in models):
        return asyncio.run(with_local_pools())
    return run_on_cluster(with_actors, job.settings, job_resources(job, used))


@asynccontextmanager
async def _client_of_actors(job: Job) -> AsyncIterator[PoolClient]:
    """Here the driver is its own rollout worker, so the heartbeat between the two needs no RPC."""
    pools, client = ModelPools(job), PoolClient(job.settings)

    async def beat() -> None:
        for version in itertools.count():
            report = client.heartbeat(version, pools.roster(), with_busy_spans=False)
            for name, actor, cause in (it for it in report.failures if it[0] in pools.running):
                pools.running[name].fail(actor, cause)
            pools.set_demand(report.demand)
            pools.offer_turn(report.waiting)
            await asyncio.sleep(HEARTBEAT_EVERY_S)

    beating = asyncio.create_task(beat())
    try:
        yield client
    finally:
        beating.cancel()
        pools.stop_all()

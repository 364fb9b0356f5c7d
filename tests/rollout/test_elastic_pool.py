import asyncio
import time
from contextlib import asynccontextmanager

import psutil
import pytest
import ray

from raylrl.cluster.claims import Claim
from raylrl.config.settings import Settings, Timeouts
from raylrl.rollout.elastic_pool import ElasticPool
from raylrl.rollout.member import Service

pytestmark = pytest.mark.usefixtures("cluster")


@asynccontextmanager
async def started(start_s=60, **fields):
    pool = ElasticPool(Service("The sleeper", "tests.support.sleeper:Sleeper", (), **fields), 1, Settings())
    try:
        await pool.start()
        pool._settings = Settings(timeouts=Timeouts(start_s=start_s))
        yield pool
    finally:
        pool.stop()


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.05)


def two_calls(pool, seconds):
    return asyncio.gather(*(pool.serve("sleep", (seconds,), load=1, slots=1) for _ in range(2)))


async def test_a_pool_serves_while_it_grows_and_a_leaver_drains_first():
    async with started() as pool:
        pool.resize(2)
        (first,) = set(await two_calls(pool, 0.2))
        assert pool.read().queued_s >= 0.2
        await until(lambda: pool.read().serving == 2)
        queued_s, in_flight = pool.read().queued_s, two_calls(pool, 1)
        await asyncio.sleep(0.2)
        assert pool.read().queued_s == queued_s
        pool.resize(1)
        assert set(await two_calls(pool, 0)) == {first}
        (leaver,) = set(await in_flight) - {first}
        await until(lambda: not psutil.pid_exists(leaver))


async def test_an_engine_joins_and_leaves_only_through_a_sync():
    async with started(needs_weights=True) as pool:
        assert len(await pool.begin_sync()) == 1
        pool.end_sync()
        pool.resize(2)
        await until(lambda: pool.wants_sync)
        assert len(await pool.begin_sync()) == 2 and len(set(await two_calls(pool, 0.1))) == 1
        pool.end_sync()
        both = set(await two_calls(pool, 0.1))
        assert len(both) == 2 and not pool.wants_sync
        pool.resize(1)
        await asyncio.sleep(0.5)
        assert all(map(psutil.pid_exists, both)) and pool.wants_sync and len(await pool.begin_sync()) == 1
        pool.end_sync()
        await until(lambda: sum(map(psutil.pid_exists, both)) == 1)

        pool.resize(2)
        await until(lambda: pool.wants_sync)
        ray.kill(pool._members[-1].handle)
        await asyncio.sleep(0.5)
        assert len(await pool.begin_sync()) == 1 and "goes on without that replica" in pool.news[0]


async def test_a_newcomer_that_finds_no_room_costs_the_run_nothing():
    async with started(start_s=1, claim=Claim("sleepers", "", {"CPU": 1.5})) as pool:
        pool.resize(2)
        await until(lambda: pool.read().has_failed)
        assert (pool.read().serving, pool.read().coming) == (1, 0) and await two_calls(pool, 0)

"""A pool of real actors, and a balancer that calls them."""

import asyncio
import time
from contextlib import asynccontextmanager

import psutil
import pytest
import ray

from raylrl.cluster.balancer import Affinity, Balancer
from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica, Service
from raylrl.cluster.resources import Resources
from raylrl.cluster.waiting import describe_stalls
from raylrl.config.settings import Settings
from raylrl.config.supervision import Timeouts
from raylrl.errors import CallFailed, ReplicaFailure, RoleFailure, RoleTimeout, RunError
from tests.support.messages import lines_naming, naming

pytestmark = pytest.mark.usefixtures("cluster")


@asynccontextmanager
async def sleepers(count, *arguments, service=(), **settings):
    """Gives the pool, and a function that calls one of its replicas."""
    settings = Settings(**settings)
    pool = Pool(Service("The sleeper", "tests.support.sleeper:Sleeper", arguments, **dict(service)), count, settings)
    balancer = Balancer(pool.serving_replicas, pool.replace_failed_replica, settings)
    try:
        await pool.wait_until_started()
        yield pool, lambda method, *given, **how: balancer.call(method, given, **how)
    finally:
        pool.stop()


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.05)


def twice(call, seconds):
    return asyncio.gather(call("sleep", seconds), call("sleep", seconds))


async def test_calls_go_to_the_least_loaded_and_every_wait_names_its_role_request_and_node(capsys):
    where = "a nap", ray.get_runtime_context().get_node_id()[:8], ray.util.get_node_ip_address()
    async with sleepers(2, timeouts={"sync_s": 1}) as (_, call):
        heavy, *light = await asyncio.gather(*(call("sleep", 0.2, load=load) for load in (10, 3, 3, 3)))
        assert len(set(light)) == 1 and heavy not in light
        affinity = Affinity()
        assert len(set(await asyncio.gather(*(call("sleep", 0.1, affinity=affinity) for _ in range(4))))) == 1
        waiting = asyncio.ensure_future(call("sleep", 30, timeout_key="sync_s", request="a nap"))
        await asyncio.sleep(0.7)
        (stall,) = describe_stalls(0.5)
        assert lines_naming(stall, "The sleeper", "not answered", "1 s", *where)
        assert not describe_stalls(5)
        with pytest.raises(CallFailed) as caught:
            await waiting
        assert lines_naming(str(caught.value), "The sleeper", "no progress", "1 s", *where)
        with pytest.raises(CallFailed, match="TypeError"):
            await call("sleep", "long")
        with pytest.raises(RunError, match=r"^bad \\ud83d$"):
            await call("stammer")
        assert "replaced" not in capsys.readouterr().err
        assert not [stall for stall in describe_stalls(0) if "health" not in stall]


async def test_time_in_a_moving_queue_does_not_count_and_silence_does():
    async with sleepers(1, timeouts={"episode_s": 1}) as (_, call):
        assert len(await asyncio.gather(*(call("queue", 0.2) for _ in range(8)))) == 8
        answered = asyncio.ensure_future(call("queue", 0))
        await asyncio.sleep(0)
        time.sleep(1.2)  # A caller whose own event loop is held up does not blame the replica.
        assert await answered
        with pytest.raises(CallFailed, match=naming("no progress", "1 s", "timeouts.episode_s")):
            await call("queue", 30)


@pytest.mark.slow
async def test_a_download_may_outlast_the_start_deadline_and_a_hung_start_may_not():
    async def start(bytes_each_time):
        service = Service("The loader", "tests.support.sleeper:Loader", (6, bytes_each_time))
        replica = Replica(service, 0, Timeouts())
        try:
            await replica.wait_for_node()
            replica.timeouts = Timeouts(start_s=1.5)
            await replica.start(service)
        finally:
            replica.stop()

    await start(2**24)
    with pytest.raises(RoleTimeout, match=naming("no progress", "1.5 s", "loading")):
        await start(0)


async def test_a_first_start_that_fails_is_no_reason_to_restart_the_run(tmp_path):
    with pytest.raises(RunError, match="fallen off the bus") as caught:
        async with sleepers(1, tmp_path):
            pass
    assert not isinstance(caught.value, RoleFailure)


@pytest.mark.slow
async def test_a_dead_or_frozen_replica_is_replaced_and_its_call_is_made_again(capsys):
    async with sleepers(1, timeouts={"health_s": 2}) as (pool, call):
        for fault, sign in ((psutil.Process.kill, "died"), (psutil.Process.suspend, "a health check")):
            process = psutil.Process(await call("sleep", 0))
            waiting = asyncio.ensure_future(call("sleep", 0.5))
            await asyncio.sleep(0.1)
            fault(process)
            assert await waiting != process.pid
            assert sign in capsys.readouterr().err
            assert len(pool.serving_replicas()) == 1
        await asyncio.to_thread(process.wait, 20)
        with pytest.raises(ReplicaFailure, match="The sleeper died"):
            await call("crash")
        assert capsys.readouterr().err.count("It is being replaced") == 2


async def test_replacements_that_never_start_end_with_their_cause(tmp_path):
    async with sleepers(1, tmp_path / "broken", recovery={"retries": 1}) as (pool, call):
        (tmp_path / "broken").touch()
        actor = pool.serving_replicas()[0].actor
        ray.kill(actor)
        with pytest.raises(ray.exceptions.RayActorError):  # The kill takes a moment, in which it could still answer.
            while True:
                await actor.__ray_ready__.remote()
        with pytest.raises(RunError, match=r"(?s)recovery\.retries.*spent.*fallen off the bus"):
            await call("sleep", 0)
        with pytest.raises(RunError, match="fallen off the bus"):  # As the driver learns of it, with no call.
            pool.serving_replicas()


async def test_work_that_queues_within_a_replica_counts_though_slots_are_free():
    async with sleepers(1, service={"slots": 128}) as (pool, call):
        pool.set_demand(12)
        await call("sleep", 0.1)
        assert pool.stats().queued_s == 0
        await call("report", 3)
        await until(lambda: pool.stats().queued_s)
        before = pool.stats()
        await asyncio.sleep(0.1)
        after = pool.stats()
        assert after.needed_replica_s - before.needed_replica_s == pytest.approx(3 * (after.queued_s - before.queued_s))
        pool.set_demand(0)  # Its last health check is now out of date.
        assert pool.stats().queued_s == pool.stats().queued_s


async def test_a_pool_serves_while_it_grows_and_a_leaver_drains_first():
    async with sleepers(1) as (pool, call):
        pool.resize(2)
        pool.set_demand(2)
        (first,) = set(await twice(call, 0.2))
        assert pool.stats().queued_s >= 0.2
        await until(lambda: pool.stats().serving == 2)
        queued_s, in_flight = pool.stats().queued_s, twice(call, 1.5)
        await asyncio.sleep(0.2)
        assert pool.stats().queued_s == queued_s
        pool.resize(1)
        assert set(await twice(call, 0)) == {first}
        (leaver,) = set(await in_flight) - {first}
        await until(lambda: not psutil.pid_exists(leaver))


async def test_an_engine_joins_and_leaves_only_through_a_sync(capsys):
    async with sleepers(1, service={"needs_weights": True}) as (pool, call):
        assert len(await pool.begin_sync()) == 1
        pool.end_sync()
        pool.resize(2)
        await until(lambda: pool.wants_sync)
        assert len(await pool.begin_sync()) == 2 and len(set(await twice(call, 0.1))) == 1
        pool.end_sync()
        both, listed = set(await twice(call, 0.1)), pool.serving_replicas()
        assert len(both) == 2 and not pool.wants_sync
        pool.resize(1)
        await asyncio.sleep(0.5)
        # A worker that has not heard of it must not sample from an engine that gets no more weights.
        behind = Balancer(lambda: listed, pool.replace_failed_replica, Settings())
        assert len(set(await asyncio.gather(*(behind.call("sleep", (0.1,)) for _ in range(4))))) == 1
        assert all(map(psutil.pid_exists, both))
        assert pool.wants_sync
        assert len(await pool.begin_sync()) == 1
        pool.end_sync()
        await until(lambda: sum(map(psutil.pid_exists, both)) == 1)
        pool.resize(2)
        await until(lambda: pool.wants_sync)
        ray.kill(pool.replicas_in_state("loaded")[0].actor)
        await asyncio.sleep(0.5)
        assert len(await pool.begin_sync()) == 1
        assert lines_naming(capsys.readouterr().err, "The sleeper", "without", "replica")


async def test_a_newcomer_that_finds_no_room_costs_the_run_nothing():
    async with sleepers(1, service={"resources": Resources("sleepers", "", {"CPU": 1.5})}) as (pool, call):
        pool._settings = Settings(timeouts=Timeouts(start_s=1))
        pool.resize(2)
        await until(lambda: pool.stats().has_start_failed)
        assert (pool.stats().serving, pool.stats().pending) == (1, 0) and await twice(call, 0)

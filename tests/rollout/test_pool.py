import asyncio
from contextlib import asynccontextmanager

import psutil
import pytest
import ray

from raylrl.cluster.claims import learner_claim, pool_claim
from raylrl.cluster.fit import shortfall
from raylrl.cluster.nodes import free_room
from raylrl.config.settings import Settings, Timeouts
from raylrl.data.items import Item
from raylrl.errors import CallFailed, Overdue, ReplicaLost, RoleLost, RunError
from raylrl.records import Reply
from raylrl.rollout.member import Member, Service
from raylrl.rollout.pool import Pool
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.placement import place
from raylrl.waiting import stalls
from tests.support.judge import Answer, verdict
from tests.support.local import job_of, said

pytestmark = pytest.mark.usefixtures("cluster")


@asynccontextmanager
async def sleepers(count, *arguments, **settings):
    pool = Pool(Service("The sleeper", "tests.support.sleeper:Sleeper", arguments), count, Settings(**settings))
    try:
        await pool.start()
        yield pool
    finally:
        pool.stop()


async def test_calls_go_to_the_least_loaded_and_every_wait_names_its_role_request_and_node():
    where = f"(a nap, on node {ray.get_runtime_context().get_node_id()[:8]} at {ray.util.get_node_ip_address()})"
    async with sleepers(2, timeouts={"sync_s": 1}) as pool:
        heavy, *light = await asyncio.gather(*(pool.call("sleep", 0.2, load=load) for load in (10, 3, 3, 3)))
        assert len(set(light)) == 1 and heavy not in light
        call = asyncio.ensure_future(pool.call("sleep", 30, deadline="sync_s", request="a nap"))
        await asyncio.sleep(0.7)
        assert stalls(0.5) == [f"The sleeper has not answered for 1 s {where}."] and not stalls(5)
        with pytest.raises(CallFailed) as caught:
            await call
        assert f"The sleeper did not finish within 1 s {where}" in str(caught.value)
        with pytest.raises(CallFailed, match="TypeError"):
            await pool.call("sleep", "long")
        with pytest.raises(RunError, match=r"^bad \\ud83d$"):
            await pool.call("stammer")
        assert not pool.news and not stalls(0)


async def test_time_in_a_moving_queue_does_not_count_and_silence_does():
    async with sleepers(1, timeouts={"episode_s": 1}) as pool:
        assert len(await asyncio.gather(*(pool.call("queue", 0.2) for _ in range(12)))) == 12
        with pytest.raises(CallFailed, match=r"made no progress for 1 s.*timeouts\.episode_s"):
            await pool.call("queue", 30)


@pytest.mark.slow
async def test_a_download_may_outlast_the_start_deadline_and_a_hung_start_may_not():
    async def start(bytes_each_time):
        service = Service("The loader", "tests.support.sleeper:Loader", (6, bytes_each_time))
        member = Member(service, 0, Timeouts())
        try:
            await member.place()
            member.timeouts = Timeouts(start_s=1.5)
            await member.start()
        finally:
            member.end()

    await start(2**24)
    with pytest.raises(Overdue, match=r"made no progress for 1.5 s \(loading"):
        await start(0)


@pytest.mark.slow
async def test_an_episode_is_not_charged_for_its_wait_for_a_busy_judge(judge):
    judge.script = lambda request: Answer(verdict(), delay_s=0.5)
    job = job_of(f"models.judge.url={judge.url}", "models.judge.concurrency=1", "timeouts.episode_s=2")
    item = Item("row", job.task.validate({"messages": said("cough")}))
    async with Rollouts(job) as rollouts:
        scored = await rollouts.score(item, {"policy": [Reply("policy", f"Dry {n}?", "stop") for n in range(12)]})
    assert [it.reward for it in scored["policy"]] == [4] * 12 and len(judge.requests) == 12


async def test_a_first_start_that_fails_is_no_reason_to_restart_the_run(tmp_path):
    with pytest.raises(RunError, match="fallen off the bus") as caught:
        async with sleepers(1, tmp_path):
            pass
    assert not isinstance(caught.value, RoleLost)


@pytest.mark.slow
async def test_a_dead_or_frozen_replica_is_replaced_and_its_call_is_made_again():
    async with sleepers(1, timeouts={"health_s": 2}) as pool:
        for fault, sign in ((psutil.Process.kill, "died"), (psutil.Process.suspend, "a health check")):
            process, call = psutil.Process(await pool.call("sleep", 0)), asyncio.ensure_future(pool.call("sleep", 0.5))
            await asyncio.sleep(0.1)
            fault(process)
            assert await call != process.pid and sign in pool.news[-2] and len(pool.handles) == 1
        await asyncio.to_thread(process.wait, 20)
        with pytest.raises(ReplicaLost, match="The sleeper died"):
            await pool.call("crash")
        assert "".join(pool.news).count("It is being replaced") == 4


async def test_replacements_that_never_start_end_with_their_cause(tmp_path):
    async with sleepers(1, tmp_path / "broken", recovery={"retries": 1}) as pool:
        (tmp_path / "broken").touch()
        ray.kill(pool.handles[0])
        with pytest.raises(RunError, match=r"(?s)recovery\.retries are spent.*fallen off the bus"):
            await pool.call("sleep", 0)
        with pytest.raises(RunError, match="fallen off the bus"):  # As the driver learns of it, with no call.
            pool.check_alive()


@pytest.mark.slow
async def test_four_workers_respect_one_limit(judge):
    judge.script = lambda request: Answer(verdict(), delay_s=0.1)
    job = job_of(f"models.judge.url={judge.url}", "models.judge.concurrency=3", "rollout.workers=4")
    item = Item("row", job.task.validate({"messages": said("cough")}))
    async with Rollouts(job) as rollouts:
        scored = await asyncio.gather(
            *(rollouts.score(item, {"policy": [Reply("policy", f"Dry {n}?", "stop")]}) for n in range(24))
        )
    assert [it["policy"][0].reward for it in scored] == [4] * 24 and judge.most_active == 3


@pytest.mark.slow
async def test_a_pool_that_grew_for_preparation_gives_its_room_back_to_the_learner(llama):
    job = job_of(f"models.judge.path={llama}", "models.judge.replicas=[1,2]", "models.judge.cpus=0.9")
    job = job.changed({"models": {"policy": {"learner": {"cpus": 1}}}, "timeouts": {"start_s": 120}})
    async with Rollouts(job) as rollouts:
        await rollouts.place("judge")
        await rollouts.ask_router("resize", "judge", 2)
        while not shortfall([learner_claim(job.settings, "policy")], free_room()):
            await asyncio.sleep(0.1)
        await place(job, [pool_claim(job.settings, "judge"), learner_claim(job.settings, "policy")], rollouts)
        assert len(await rollouts.replicas("judge")) == 1

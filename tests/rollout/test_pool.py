import asyncio

import pytest
import ray

from raylrl.cluster.claims import learner_claim, pool_claim
from raylrl.cluster.fit import shortfall
from raylrl.cluster.nodes import free_room
from raylrl.config.settings import Timeouts
from raylrl.data.rows import Item
from raylrl.errors import RunError
from raylrl.records import Reply
from raylrl.rollout.pool import Pool, Service
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.placement import place
from tests.support.judge import Answer, verdict
from tests.support.local import job_of, said

pytestmark = pytest.mark.usefixtures("cluster")


async def test_calls_go_to_the_least_loaded_and_every_wait_ends_with_a_name():
    pool = Pool(Service("The sleeper", "tests.support.sleeper:Sleeper", ()), 2, Timeouts(sync_s=0.1))
    try:
        await pool.start()
        heavy, *light = await asyncio.gather(*(pool.call("sleep", 0.2, load=load) for load in (10, 3, 3, 3)))
        assert len(set(light)) == 1 and heavy not in light
        with pytest.raises(RunError, match=r"The sleeper did not finish within 0.1 s"):
            await pool.call("sleep", 30, deadline="sync_s")
        ray.kill(pool.handles[0])
        with pytest.raises(RunError, match="The sleeper died"):
            await pool.call("sleep", 30)
    finally:
        pool.stop()


async def test_four_workers_respect_one_limit(judge):
    judge.script = lambda request: Answer(verdict(), delay_s=0.1)
    job = job_of(f"models.judge.url={judge.url}", "models.judge.concurrency=3", "rollout.workers=4")
    item = Item("row", job.task.validate({"messages": said("cough")}))
    async with Rollouts(job) as rollouts:
        scored = await asyncio.gather(
            *(rollouts.score(item, {"policy": [Reply("policy", f"Dry {n}?", "stop")]}) for n in range(24))
        )
    assert [it["policy"][0].reward for it in scored] == [4] * 24 and judge.most_active == 3


async def test_a_pool_that_grew_for_preparation_gives_its_room_back_to_the_learner(llama):
    job = job_of(f"models.judge.path={llama}", "models.judge.replicas=[1,2]", "models.judge.cpus=0.9")
    job = job.changed({"models": {"policy": {"learner": {"cpus": 1}}}, "timeouts": {"start_s": 120}})
    async with Rollouts(job) as rollouts:
        await rollouts.place("judge")
        await rollouts._router.call("resize", "judge", 2)
        while not shortfall([learner_claim(job.settings, "policy")], free_room()):
            await asyncio.sleep(0.1)
        await place(job, [pool_claim(job.settings, "judge"), learner_claim(job.settings, "policy")], rollouts)
        assert len(await rollouts.replicas("judge")) == 1

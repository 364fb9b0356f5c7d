import asyncio

import pytest
import ray

from raylrl.config.settings import Timeouts
from raylrl.data.rows import Item
from raylrl.errors import RunError
from raylrl.records import Reply
from raylrl.rollout.pool import Pool, Service
from raylrl.rollout.rollouts import Rollouts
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
            *(rollouts.score(item, {"policy": [Reply("policy", "Dry?", "stop")]}) for _ in range(24))
        )
    assert [it["policy"][0].reward for it in scored] == [4] * 24 and judge.most_active == 3

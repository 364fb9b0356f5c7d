"""Real rollout workers, and the pools that they call."""

import asyncio

import pytest

from raylrl import Reply
from raylrl.cluster.nodes import unclaimed_inventory
from raylrl.cluster.placement import describe_shortfall
from raylrl.cluster.resources import learner_resources, pool_resources
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.rollout.rollouts import Rollouts
from tests.support.judge import Answer, verdict
from tests.support.local import job_of, said
from tests.support.runs import tiny

pytestmark = pytest.mark.usefixtures("cluster")

TURNS = """
import asyncio
from raylrl import Task

class Turns(Task):
    async def rollout(self, row, ctx):
        policy = ctx.model("policy")
        replies = await policy.sample("hello", n=3, min_tokens=row["tokens"], max_tokens=row["tokens"])
        return await asyncio.gather(*(policy.extend(reply, "and then?") for reply in replies))
"""


@pytest.mark.slow
async def test_a_trajectory_stays_on_one_engine_and_a_cancelled_one_stops_generating(llama, tmp_path):
    (tmp_path / "turns.py").write_text(TURNS)
    async with Rollouts(job_of(*tiny(llama), "models.policy.replicas=2", task=tmp_path / "turns.py")) as rollouts:
        await rollouts.start_all_pools()

        async def of_engines(read):
            engines = rollouts.pools.running["policy"].serving_replicas()
            return sorted(await asyncio.gather(*(engine.actor.__ray_call__.remote(read) for engine in engines)))

        await rollouts.rollout(Item("short", {"tokens": 2}), "1-0")
        assert await of_engines(lambda actor: actor._requests_begun) == [0, 1 + 3]  # One RPC for each call.
        assert sorted(map(bool, (await rollouts.take_busy_spans())["policy"].values())) == [False, True]
        long = asyncio.ensure_future(rollouts.rollout(Item("long", {"tokens": 4000}), "1-1"))
        while await of_engines(lambda actor: len(actor._service._decoder.running)) != [0, 3]:
            assert not long.done()
            await asyncio.sleep(0.05)
        long.cancel()
        await asyncio.sleep(2)
        assert await of_engines(lambda actor: len(actor._service._decoder.running)) == [0, 0]
        assert await of_engines(lambda actor: actor._requests_answered) == [0, 4]


@pytest.mark.slow
async def test_an_episode_is_not_charged_for_its_wait_for_a_busy_judge(judge):
    judge.script = lambda request: Answer(verdict(), delay_s=0.5)
    job = job_of(f"models.judge.url={judge.url}", "models.judge.concurrency=1", "timeouts.episode_s=2")
    item = Item("row", job.task.validate({"messages": said("cough")}))
    async with Rollouts(job) as rollouts:
        scored = await rollouts.score(item, {"policy": [Reply("policy", f"Dry {n}?", "stop") for n in range(12)]})
    assert [reply.reward for reply in scored["policy"]] == [4] * 12 and len(judge.requests) == 12


@pytest.mark.slow
async def test_four_workers_respect_one_limit(judge):
    judge.script = lambda request: Answer(verdict(), delay_s=0.1)
    job = job_of(f"models.judge.url={judge.url}", "models.judge.concurrency=3", "rollout.workers=4")
    item = Item("row", job.task.validate({"messages": said("cough")}))
    async with Rollouts(job) as rollouts:
        scored = await asyncio.gather(
            *(rollouts.score(item, {"policy": [Reply("policy", f"Dry {n}?", "stop")]}) for n in range(24))
        )
    assert [replies["policy"][0].reward for replies in scored] == [4] * 24
    assert judge.most_active == 3


@pytest.mark.slow
async def test_a_pool_that_grew_for_preparation_gives_its_room_back_to_the_learner(llama):
    job = job_of(f"models.judge.path={llama}", "models.judge.replicas=[1,2]", "models.judge.cpus=0.9")
    job = job.with_settings({"models": {"policy": {"learner": {"cpus": 1}}}, "timeouts": {"start_s": 120}})
    async with Rollouts(job) as rollouts:
        await rollouts.start_pool("judge")
        rollouts.pools.running["judge"].resize(2)
        while not describe_shortfall([learner_resources(job.settings, "policy")], unclaimed_inventory()):
            await asyncio.sleep(0.1)
        await rollouts.place_roles([pool_resources(job.settings, "judge"), learner_resources(job.settings, "policy")])
        assert len(await rollouts.start_pool("judge")) == 1


async def test_a_model_that_cannot_start_on_first_use_fails_its_caller(llama):
    async with Rollouts(job_of(*tiny(llama, "judge"), "models.judge.labels={zone: us east}")) as rollouts:
        with pytest.raises(RunError, match=r"Cannot start judge.*us east"):
            await asyncio.wait_for(rollouts.ping_model("judge"), 60)

import asyncio
import random
from types import SimpleNamespace

import pytest

from raylrl import Episode, Reply
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.outage import OutageWatch
from raylrl.store.checkpoints import RunState
from tests.support.local import job_of
from tests.support.messages import naming


def buffer_of(rollout, rows, *words):
    job = job_of(*words)
    return Buffer(
        SimpleNamespace(job=job, rollout=rollout, outages=OutageWatch(job.settings)), range(100), rows, RunState()
    )


def scripted(rewards, *words, **fields):
    """One row in a step, whose groups get these rewards in turn."""
    script = iter(rewards)

    async def rollout(item, name, step):
        return Episode(
            name, item, {}, [Reply("policy", "", "stop", reward=reward, **fields) for reward in next(script)]
        )

    return buffer_of(rollout, 9, "batch={prompts: 1, refills: 3, max_empty_steps: 2}", *words)


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("sync_every", [1, 3])
async def test_lag_reaches_its_bound_but_never_exceeds_it_and_slow_episodes_are_waited_for(staleness, sync_every):
    rng = random.Random(0)
    version = 0
    lags = []

    async def rollout(item, episode_id, step):
        episode = Episode(episode_id, item, {"started_under": version}, [Reply("policy", "", "stop")])
        await asyncio.sleep(rng.choice([0, 0, 0.01]))
        return episode

    with buffer_of(rollout, 48, "batch.prompts=4", f"staleness={staleness}") as buffer:
        for step in range(1, 13):
            episodes = await buffer.sample_episodes()
            assert [episode.id for episode in episodes] == [f"{step}-{index}" for index in range(4)]
            lags += [step - 1 - episode.row["started_under"] for episode in episodes]
            await asyncio.sleep(0.001)
            version = step if step % sync_every == 0 else version
    assert max(lags) == staleness + sync_every - 1 and buffer.rows_taken == 48


async def test_later_steps_are_sampled_while_the_learner_works_and_end_with_the_buffer():
    started, cancelled = [], []

    async def rollout(item, episode_id, step):
        started.append(episode_id)
        try:
            await asyncio.sleep(0 if episode_id == "1-0" else 100)
        except asyncio.CancelledError:
            cancelled.append(episode_id)
            raise
        return Episode(episode_id, item, {}, [])

    with buffer_of(rollout, 10, "batch.prompts=1", "staleness=2") as buffer:
        await buffer.sample_episodes()
    await asyncio.sleep(0.01)
    assert (started, cancelled) == (["1-0", "2-0", "3-0"], ["2-0", "3-0"])


async def test_flat_groups_are_dropped_and_replaced_by_the_same_rows_every_time():
    runs = [await scripted([(1, 1), (None, None), (0, 1)]).sample_episodes() for _ in range(2)]
    flat, _unscored, varied = runs[0]
    assert [reply.dropped for reply in flat.replies] == ["equal rewards"] * 2
    assert [reply.dropped for reply in varied.replies] == [None] * 2
    assert [episode.row_id for episode in runs[0]] == [episode.row_id for episode in runs[1]]
    assert len({episode.row_id for episode in runs[0]}) == 3
    assert [episode.counts["rows/refilled"] for episode in runs[0]] == [0, 1, 1]


async def test_each_episode_is_told_its_step_and_so_is_a_refill():
    steps = {}

    async def rollout(item, episode_id, step):
        steps[episode_id] = step
        return Episode(episode_id, item, {}, [Reply("policy", "", "stop", reward=1)])

    with buffer_of(rollout, 2, "batch={prompts: 1, refills: 1}") as buffer:
        await buffer.sample_episodes()
        await buffer.sample_episodes()
    assert steps == {"1-0": 1, "1-0+1": 1, "2-0": 2, "2-0+1": 2}


async def test_without_refills_a_flat_group_stays_and_a_failing_judge_is_not_asked_for_more():
    (episode,) = await scripted([(1, 1)], "batch.refills=0").sample_episodes()
    assert not episode.replies[0].dropped
    buffer = scripted([(None, None)], judge_failure="down")
    assert len(await buffer.sample_episodes()) == 1 and "down" in buffer.judge_outage_cause


async def test_constant_rewards_end_with_a_diagnosis():
    buffer = scripted([(1, 1)] * 4 + [(0, 1)] + [(1, 1)] * 8)
    for _ in range(3):
        buffer.raise_if_stalled(await buffer.sample_episodes())
    with pytest.raises(RunError, match=naming("2 steps", "4 rows", "equal rewards")):
        buffer.raise_if_stalled(await buffer.sample_episodes())


async def rows_taken(state, steps, *words):
    """Of ten rows, the even ones are always solved."""

    async def rollout(item, name, step):
        return Episode(
            name, item.id, {}, [Reply("policy", "", "stop", reward=reward) for reward in (1, 1 - int(item.id) % 2)]
        )

    job = job_of("batch.prompts=10", "retire.reward=1", *words)
    rollouts = SimpleNamespace(job=job, rollout=rollout, outages=OutageWatch(job.settings))
    with Buffer(rollouts, [Item(str(n), {"n": n}) for n in range(10)], 1000, state) as buffer:
        rows_by_step = []
        for _ in range(steps):
            rows_by_step.append([int(episode.row_id) for episode in await buffer.sample_episodes()])
        return rows_by_step, buffer.resume_state


async def test_solved_rows_give_way_come_back_now_and_then_and_a_resume_knows_them():
    (first, *later), _ = await rows_taken(RunState(), 61, "retire.comeback=0.2")
    assert sorted(first) == list(range(10)) and all(len(step_rows) == 10 for step_rows in later)
    comebacks = sum(row % 2 == 0 for step_rows in later for row in step_rows)
    assert 0.12 < comebacks / (5 * 60) < 0.28  # Five solved rows have a chance in each of 60 steps.
    _, state = await rows_taken(RunState(), 3, "retire.comeback=0.2")
    stored = RunState.model_validate_json(RunState(step=3, **state).model_dump_json())
    assert (await rows_taken(stored, 5, "retire.comeback=0.2"))[0] == later[2:7]
    without_comebacks, _ = await rows_taken(stored, 9, "retire.comeback=0")
    assert all(row % 2 for step_rows in without_comebacks for row in step_rows)

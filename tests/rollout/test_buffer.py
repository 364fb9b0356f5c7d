import asyncio
import random

import pytest

from raylrl.rollout.buffer import Buffer


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("sync_every", [1, 3])
async def test_lag_reaches_its_bound_but_never_exceeds_it_and_slow_episodes_are_waited_for(staleness, sync_every):
    rng, version, lags = random.Random(0), 0, []

    async def rollout(item, episode_id):
        started_under = version
        await asyncio.sleep(rng.choice([0, 0, 0.01]))
        return [(item, started_under)]

    batches = [[(step, index) for index in range(4)] for step in range(12)]
    with Buffer(batches, rollout, staleness) as buffer:
        for step, batch in enumerate(batches, 1):
            episodes = await buffer.take()
            assert [item for item, _ in episodes] == batch
            lags += [step - 1 - started_under for _, started_under in episodes]
            await asyncio.sleep(0.001)
            version = step if step % sync_every == 0 else version
    assert max(lags) == staleness + sync_every - 1


async def test_later_steps_are_sampled_while_the_learner_works_and_end_with_the_buffer():
    started, cancelled = [], []

    async def rollout(item, episode_id):
        started.append(item)
        try:
            await asyncio.sleep(item * 100)
        except asyncio.CancelledError:
            cancelled.append(item)
            raise
        return []

    with Buffer(([step] for step in range(10)), rollout, staleness=2) as buffer:
        await buffer.take()
    await asyncio.sleep(0.01)
    assert (started, cancelled) == ([0, 1, 2], [1, 2])

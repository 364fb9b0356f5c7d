import pytest

from raylrl import Episode, Reply
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.rollout.refill import Refill


def refill_of(rewards, refills=3, **fields):
    script = iter(rewards)

    async def rollout(item, name):
        return Episode(name, item, {}, [Reply("policy", "", "stop", reward=it, **fields) for it in next(script)])

    return Refill(Settings(batch={"refills": refills, "max_empty_steps": 2}), ["policy"], range(100), rollout)


async def test_flat_groups_are_dropped_and_replaced_by_the_same_rows_every_time():
    runs = [await refill_of([(1, 1), (None, None), (0, 1)]).fill(-1, "1-0") for _ in range(2)]
    assert [[it.dropped for it in episode.replies] for episode in runs[0]][::2] == [["equal rewards"] * 2, [None] * 2]
    assert [it.row_id for it in runs[0]] == [it.row_id for it in runs[1]] and len({it.row_id for it in runs[0]}) == 3
    assert [it.counts["rows/refilled"] for it in runs[0]] == [0, 1, 1]


async def test_without_refills_a_flat_group_stays_and_a_failing_judge_is_not_asked_for_more():
    (episode,) = await refill_of([(1, 1)], refills=0).fill(0, "1-0")
    assert not episode.replies[0].dropped
    assert len(await refill_of([(None, None)], judge_failure="down").fill(0, "1-0")) == 1


async def test_constant_rewards_end_with_a_diagnosis():
    refill = refill_of([(1, 1)] * 4 + [(0, 1)])
    empty, useful = await refill.fill(0, "1-0"), await refill.fill(0, "2-0")
    for episodes in (empty, useful, empty):
        refill.end_if_fruitless(episodes)
    with pytest.raises(RunError, match=r"For 2 steps.*tried 4 rows \(equal rewards\)"):
        refill.end_if_fruitless(empty)

import asyncio

import pytest

from raylrl.cluster.turns import Turns
from raylrl.errors import RoleFailure


class Role:
    def __init__(self, name, log):
        self.name = name
        self.log = log
        self.fault = None

    async def sleep(self):
        await asyncio.sleep(0.01)
        if self.fault:
            raise self.fault
        self.log.append(f"{self.name} sleeps")

    async def wake(self):
        self.log.append(f"{self.name} wakes")


def roles(*names):
    log = []
    return Turns(), log, *(Role(name, log) for name in names)


async def take(turns, role):
    async with turns.turn_of(role):
        role.log.append(f"{role.name} works")


async def test_a_role_wakes_only_once_the_last_one_sleeps_even_if_a_caller_was_cancelled():
    turns, log, a, b, c = roles("a", "b", "c")
    await take(turns, a)
    await take(turns, a)
    cancelled = asyncio.create_task(take(turns, b))
    await asyncio.sleep(0.002)
    cancelled.cancel()
    await take(turns, c)
    assert log == ["a wakes", "a works", "a works", "a sleeps", "b wakes", "b sleeps", "c wakes", "c works"]


async def test_the_oldest_step_decides_and_the_holder_wins_a_tie():
    turns, log, policy, judge = roles("policy", "judge")

    async def awake_after(oldest_steps):
        turns.offer(oldest_steps)
        await asyncio.sleep(0.05)
        return log[-1]

    assert await awake_after({policy: 1}) == "policy wakes"
    assert await awake_after({judge: 1, policy: 1}) == "policy wakes"
    with turns.suspending_pool_wakeups():
        assert await awake_after({policy: 2, judge: 1}) == "policy wakes"
    assert await awake_after({policy: 2, judge: 1}) == "judge wakes"


async def test_after_a_handover_that_broke_off_either_role_gets_the_cards_to_itself():
    turns, log, learner, engines = roles("learner", "engines")
    async with turns.turn_of(learner):
        turns.begin_handover(engines)
    await take(turns, learner)
    assert log == ["learner wakes", "engines sleeps", "learner wakes", "learner works"]


async def test_no_role_wakes_beside_one_that_could_not_sleep():
    turns, log, a, b = roles("a", "b")
    await take(turns, a)
    a.fault = RoleFailure("stuck")
    for _ in range(2):
        with pytest.raises(RoleFailure, match="stuck"):
            await take(turns, b)
    assert "b wakes" not in log

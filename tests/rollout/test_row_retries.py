import asyncio

import pytest

from raylrl.config.settings import Settings
from raylrl.config.supervision import RecoverySettings
from raylrl.data.items import Item
from raylrl.errors import ReplicaFailure, RunError, TaskError
from raylrl.records import SET_ASIDE, Episode
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.row_retries import RowRetries


async def set_aside(work, rows):
    attempts = RowRetries(RecoverySettings(), OutageWatch(Settings()))
    each = (attempts.unless_set_aside(attempts.until_done(lambda n=n: work(n)), Item(str(n), {}), "") for n in rows)
    return {it.row_id: it.failure for it in await asyncio.gather(*each) if it.counts[SET_ASIDE]}


def episode(row):
    return Episode("", str(row), {}, [])


async def test_a_row_that_crashes_its_process_is_set_aside_and_its_neighbours_are_not():
    crashes = 0

    async def work(row):
        nonlocal crashes
        before = crashes
        await asyncio.sleep(0.001 if row == 40 else 0.005)
        crashes += row == 40
        if crashes > before:
            raise ReplicaFailure("A rollout worker died.")
        return episode(row)

    assert await set_aside(work, range(100)) == {"40": "A rollout worker died."} and crashes == 4


async def test_a_row_whose_code_fails_is_tried_twice_and_the_first_failure_is_shown(capsys):
    tries = []

    async def work(row):
        tries.append(row)
        if row == 1 or tries.count(row) == row - 1:
            raise TaskError(f"KeyError on {row}")
        return episode(row)

    assert await set_aside(work, range(3)) == {"1": "KeyError on 1"} and sorted(tries) == [0, 1, 1, 2, 2]
    assert capsys.readouterr().err.count("The first to fail: KeyError on 1") == 1


async def test_a_task_that_fails_on_many_rows_ends_the_run_with_its_error():
    async def work(row):
        raise TaskError("KeyError: 'answer'")

    with pytest.raises(RunError, match=r"4 of 4 rows kept failing.*KeyError: 'answer'"):
        await set_aside(work, range(8))

import asyncio

import pytest

from raylrl.config.settings import Settings
from raylrl.config.supervision import RecoverySettings
from raylrl.data.items import Item
from raylrl.errors import ReplicaFailure, RunError, TaskError
from raylrl.records import SET_ASIDE_COUNTER, Episode
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.row_retries import RowRetries
from tests.support.messages import lines_naming, naming


async def set_aside(work, rows):
    attempts = RowRetries(RecoverySettings(), OutageWatch(Settings()))
    runs = []
    for row in rows:
        with_retries = attempts.run_with_retries(lambda row=row: work(row))
        runs.append(attempts.await_or_set_aside(with_retries, Item(str(row), {}), ""))
    return {
        result.row_id: result.abort_reason for result in await asyncio.gather(*runs) if result.counts[SET_ASIDE_COUNTER]
    }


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

    assert await set_aside(work, range(3)) == {"1": "KeyError on 1"}
    assert sorted(tries) == [0, 1, 1, 2, 2]
    assert len(lines_naming(capsys.readouterr().err, "first", "KeyError on 1")) == 1


async def test_a_task_that_fails_on_many_rows_ends_the_run_with_its_error():
    async def work(row):
        raise TaskError("KeyError: 'answer'")

    with pytest.raises(RunError, match=naming("4 of 4 rows", "recovery.max_set_aside", "KeyError: 'answer'")):
        await set_aside(work, range(8))

import asyncio
from collections import Counter
from contextlib import nullcontext

import pytest

from raylrl.errors import RunError
from raylrl.report.progress import Progress
from raylrl.rows.preparation import prepare_source
from raylrl.rows.sources import read_source
from tests.support.local import job_of, local_worker, said, write_lines

LOGS = [{"session_id": number, "messages": said(f"cough {number}", "Dry?", "Yes", "Rest")} for number in range(8)]


class Rollouts:
    """Prepares rows in this process. Those in `failing` fail, and the command is stopped at `stop_at`."""

    autoscaler = nullcontext()

    def __init__(self, job, failing=(), stop_at=None):
        self._worker = local_worker(job)
        self._failing = failing
        self._stop_at = stop_at
        self.asked = []
        self._turn = asyncio.Lock()

    async def prepare(self, item):
        async with self._turn:
            if self._stop_at is not None and item.row["session_id"] >= self._stop_at:
                raise RunError("It was stopped.")
            number = item.row["session_id"]
            self.asked.append(number)
            return ([], Counter(failed=1)) if number in self._failing else await self._worker.prepare(item)


@pytest.fixture
def prepare(tmp_path, llama, monkeypatch):
    async def run(cache, *words, logs=LOGS, **faults):
        monkeypatch.setenv("RAYLRL_CACHE", str(tmp_path / cache))
        job = job_of(f"data.train={write_lines(tmp_path / 'logs.jsonl', logs)}", f"models.policy.path={llama}", *words)
        rollouts = Rollouts(job, **faults)
        source = await prepare_source(job, rollouts, read_source(job, "data.train", length_check=None), Progress())
        return list(source.items), rollouts.asked

    return run


async def test_a_stopped_preparation_goes_on_and_gives_what_an_unbroken_one_does(prepare, tmp_path):
    unbroken, _ = await prepare("unbroken")
    with pytest.raises(RunError, match="stopped"):
        await prepare("broken", failing=[1], stop_at=4)
    (journal,) = (tmp_path / "broken/rows").iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])  # It was killed as it wrote the fourth row.
    with pytest.raises(RunError, match="stopped"):
        await prepare("broken", failing=[1], stop_at=6)
    assert await prepare("broken") == (unbroken, [1, 6, 7]) and not journal.exists()
    assert len({file.read_bytes() for file in tmp_path.glob("*broken/prepared-v1/*")}) == 1
    assert await prepare("broken") == (unbroken, [])


async def test_an_outage_costs_only_the_rows_that_it_failed(prepare):
    with pytest.raises(RunError, match="could not be prepared"):
        await prepare("broken", failing=range(2, 8))
    assert await prepare("broken") == ((await prepare("unbroken"))[0], [2, 3, 4, 5, 6, 7])


@pytest.mark.parametrize(("words", "logs"), [(["seed=1"], LOGS), ([], LOGS[:-1])])
async def test_another_preparation_starts_from_nothing(prepare, words, logs):
    with pytest.raises(RunError, match="stopped"):
        await prepare("cache", stop_at=4)
    assert len((await prepare("cache", *words, logs=logs))[1]) == len(logs)


async def test_a_cache_that_cannot_be_written_loses_no_prepared_row(prepare, tmp_path):
    (tmp_path / "file").touch()
    assert await prepare("file") == await prepare("folder")

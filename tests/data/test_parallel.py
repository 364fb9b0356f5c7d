import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from raylrl.data import parallel
from raylrl.data.parallel import parallel_map
from raylrl.errors import RunError, UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import check_prompt_length, read_source
from tests.support.local import job_of, write_lines

DEDUPLICATING = """
from raylrl import SkipRow, Task

class Mine(Task):
    def __init__(self):
        self.seen = set()

    async def rollout(self, row, ctx): ...

    def validate(self, row):
        if row["a"] in self.seen:
            raise SkipRow("it is a repeat")
        self.seen.add(row["a"])
        return row
"""


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(parallel, "worker_count", lambda: 2)
    monkeypatch.setattr(parallel, "SERIAL_VALUES", 3)
    monkeypatch.setattr(parallel, "CHUNK_VALUES", 4)


def test_results_come_in_order_and_a_warning_once(capsys):
    def work(value):
        if value in (10, 50):
            print("Careful.", file=sys.stderr)
        return value, os.getpid()

    values, pids = zip(*parallel_map(work, range(100)), strict=True)
    assert values == tuple(range(100))
    assert pids.count(os.getpid()) == 3
    assert capsys.readouterr().err == "Careful.\n"


@pytest.mark.parametrize("on_bad_row", ["skip", "error"])
def test_workers_give_the_rows_split_and_errors_of_one_process(tmp_path, llama, monkeypatch, capsys, on_bad_row):
    def outcome():
        try:
            source = read_source(job, "data.train", length_check=check_prompt_length)
            data = build_dataset(job, source)
        except UsageError as error:
            return str(error)
        return list(data.train), data.eval, source.rows_digest, capsys.readouterr().err

    def prompt_of(number):
        if number % 11 == 5:
            return "x " * 5000
        if number % 13 == 9:
            return ""
        return f"a{number}"

    rows = [{"messages": prompt_of(number)} for number in range(60)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    file.write_text(file.read_text() + "[" * 600 + "]" * 600)
    job = job_of(f"data.train={file}", f"models.policy.path={llama}", f"data.on_bad_row={on_bad_row}")
    in_workers = outcome()
    monkeypatch.setattr(parallel, "worker_count", lambda: 1)
    assert in_workers == outcome() and "line 10: messages is empty" in str(in_workers)


def test_a_users_own_checks_see_every_row_in_one_process(tmp_path):
    task = tmp_path / "mine.py"
    task.write_text(DEDUPLICATING)
    file = write_lines(tmp_path / "rows.jsonl", [{"a": number % 50} for number in range(2000)])
    job = job_of(f"data.train={file}", task=task)
    assert len(read_source(job, "data.train", length_check=None).items) == len(job.task.seen) == 50


def test_a_worker_that_dies_is_reported():
    def die_at_20(number):
        if number == 20:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RunError, match="memory"):
        list(parallel_map(die_at_20, range(40)))


def test_workers_end_with_a_parent_that_is_killed():
    script = textwrap.dedent("""
    import itertools
    from raylrl.data import parallel
    parallel.worker_count = lambda: 2
    for number in parallel.parallel_map(abs, itertools.count()):
        if number == parallel.SERIAL_VALUES:
            print(flush=True)
            input()
    """)
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(process.children()) == 2
        process.kill()
        process.communicate(timeout=20)  # The workers hold its output open for as long as they live.


def test_a_machine_that_cannot_fork_checks_every_row_itself(monkeypatch):
    def refuse():
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(parallel, "worker_count", lambda: 2)
    assert list(parallel_map(str, range(7000))) == list(map(str, range(7000)))

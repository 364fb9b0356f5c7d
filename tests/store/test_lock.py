import json
import subprocess
import sys

import pytest

from raylrl.errors import RunError, UsageError
from raylrl.store import lock
from raylrl.store.checkpoints import Spent
from raylrl.store.lock import LOCK_FILE, RunLock


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for name, seconds in {"RENEW_S": 0.05, "LAPSE_S": 0.6, "SETTLE_S": 0.01}.items():
        monkeypatch.setattr(lock, name, seconds)


def on_another_machine(place):
    found = RunLock(str(place))
    found._ours = found._ours.replace(host="elsewhere", process="another-boot 1")
    return found


@pytest.mark.parametrize("holder", [lambda place: RunLock(str(place)), on_another_machine])
def test_a_live_run_keeps_others_out_and_hands_on_what_it_spent(tmp_path, holder):
    first = holder(tmp_path)
    first.acquire()
    with (
        first.keep_renewed(lambda: {"spent": Spent(judge_tokens=7)}),
        pytest.raises(UsageError, match="in use"),
    ):
        RunLock(str(tmp_path)).acquire()
    assert RunLock(str(tmp_path)).acquire() == Spent(judge_tokens=7)


def test_a_crashed_run_on_this_machine_holds_nobody_up(tmp_path, capsys):
    code = "import os, sys; from raylrl.store.lock import RunLock; RunLock(sys.argv[1]).acquire(); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    crashed = json.loads((tmp_path / LOCK_FILE).read_text())["token"]
    RunLock(str(tmp_path)).acquire()
    assert crashed != json.loads((tmp_path / LOCK_FILE).read_text())["token"]
    assert not capsys.readouterr().err


def test_a_silent_run_elsewhere_loses_its_hold_and_writes_nothing_when_it_wakes(tmp_path):
    frozen = on_another_machine(tmp_path)
    frozen.acquire()
    successor = RunLock(str(tmp_path))
    successor.acquire()
    with frozen.keep_renewed(lambda: {"spent": Spent()}), pytest.raises(RunError, match="taken over"):
        frozen.check_still_held()
    successor.check_still_held()
    assert not successor.is_lost


def test_a_lock_that_cannot_be_read_blocks_nothing(tmp_path):
    (tmp_path / LOCK_FILE).write_bytes(b"\0\0\0")
    assert RunLock(str(tmp_path)).acquire() == Spent()

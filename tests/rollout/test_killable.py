import os
import subprocess
import sys
import time

import psutil
import pytest

from raylrl import Reply, SandboxFailure
from raylrl.data.items import Item
from raylrl.rollout.killable import call_in_process
from tests.support.local import job_of, local_worker
from tests.support.messages import naming

TASK = """
import signal, time
from raylrl import Task

def check(text):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(60)
    except ZeroDivisionError:
        return len(text)

class Mine(Task):
    async def rollout(self, row, ctx):
        (reply,) = await ctx.model("policy").sample("hi")
        reply.reward = await ctx.call(check, reply.text)
        return [reply]
"""


async def test_an_alarm_based_checker_from_a_task_file_works(tmp_path):
    (tmp_path / "mine.py").write_text(TASK)
    given = {"policy": [Reply("policy", "four", "stop")]}
    await local_worker(job_of(task=tmp_path / "mine.py")).score(Item("row", {}), given)
    assert given["policy"][0].reward == 4


async def test_a_spinning_or_dying_function_expires_and_the_next_call_works():
    with pytest.raises(SandboxFailure, match=naming("not finish", "1 s")):
        await call_in_process(pow, 9, 9**9, timeout_s=1)
    with pytest.raises(SandboxFailure, match="status 3"):
        await call_in_process(os._exit, 3)
    with pytest.raises(ValueError, match="invalid literal"):
        await call_in_process(int, "x")
    assert await call_in_process(os.getpid) != os.getpid()


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel ends them only on Linux")
def test_a_spinning_function_dies_with_its_worker():
    spin = "lambda: (print(os.getpid(), flush=True), 9**9**9)"
    code = f"import asyncio, os; from raylrl.rollout.killable import *; asyncio.run(call_in_process({spin}))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as worker:
        child = psutil.Process(int(worker.stdout.readline()))
        worker.kill()
    time.sleep(1)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

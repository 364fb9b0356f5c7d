"""The command as a process of its own: interrupted, and submitted as a job."""

import os
import secrets
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.local import read_lines
from tests.support.processes import BIN, wait_until

pytestmark = pytest.mark.slow


def marked(mark):
    """The live processes that inherited `mark`, however they were orphaned since."""
    found = []
    for process in psutil.process_iter(["environ", "status", "cmdline"]):
        has_mark = mark in (process.info["environ"] or {}).values() or mark in " ".join(process.info["cmdline"] or [])
        if has_mark and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


@pytest.fixture
def environment():
    """Gives Ray a folder of its own, which also marks every process that the test starts."""
    folder = f"{os.environ['RAY_TMPDIR']}/{secrets.token_hex(2)}"
    Path(folder).mkdir()
    yield os.environ | {"RAY_TMPDIR": folder, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    for process in marked(folder):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.vllm  # Its engine has processes of its own, which Ray knows nothing of.
@pytest.mark.long
def test_ctrl_c_ends_cleanly_and_leaves_no_process(llama, tmp_path, environment):
    words = "task=examples/brevity.py", "data.train=examples/questions.jsonl", "steps=10000", "eval.every=0"
    words = *words, f"models.policy.path={llama}", "models.policy.engine=vllm", f"output={tmp_path}"
    run = subprocess.Popen(
        [BIN / "raylrl", "run", *words], env=environment, stderr=subprocess.PIPE, start_new_session=True, text=True
    )
    wait_until((tmp_path / "metrics.jsonl").exists, run)
    started = psutil.Process(run.pid).children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
    _, err = run.communicate(timeout=60)
    assert run.returncode == 1 and err.endswith("raylrl: interrupted.\n") and "Traceback" not in err
    assert len(started) > 5
    assert not [process for process in started if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    assert not marked(environment["RAY_TMPDIR"])
    assert read_lines(tmp_path / "metrics.jsonl")[0]["step"] == 1


@pytest.mark.long
def test_the_job_command_trains_on_a_two_core_head_node(llama, tmp_path, environment):
    (tmp_path / "token").write_text(secrets.token_hex(32))
    environment |= {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token"), "RAYLRL_STORAGE": str(tmp_path / "runs")}
    del environment["RAY_ADDRESS"]
    ports = "--port=6479", "--dashboard-port=8365", "--dashboard-agent-listen-port=0"
    start = [BIN / "ray", "start", "--head", "--block", "--num-cpus=2", *ports]
    with (tmp_path / "head.log").open("w") as log:
        head = subprocess.Popen(start, env=environment, stdout=log, stderr=log, cwd=tmp_path)
    try:
        wait_until(lambda: "--block" in (tmp_path / "head.log").read_text(), head)
        words = f"models.policy.path={llama}", "steps=2", "eval.max_rows=4", "warmup.steps=1"
        submit = [BIN / "ray", "job", "submit", "--address=http://127.0.0.1:8365", "--"]
        job = subprocess.run(
            [*submit, "python", "-m", "raylrl.run", "task=learn2ask", *words],
            env=environment,
            capture_output=True,
            text=True,
        )
        assert job.returncode == 0 and "profile cpu" in job.stdout and "step 2/2" in job.stdout, job.stdout + job.stderr
        assert len(list(tmp_path.glob("runs/learn2ask-*/final/policy/model.safetensors"))) == 1
    finally:
        head.kill()  # The fixture ends what it started.
        head.wait()

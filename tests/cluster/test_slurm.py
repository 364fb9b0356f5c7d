"""The Slurm script, with scripted stand-ins for Slurm's commands and for the job that it submits."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cluster/slurm.sh"
COMMANDS = {
    "srun": "exec sleep 60",
    "scontrol": 'if [ "$1" = show ]; then echo node; else echo "$*" >>"$HOME/calls"; fi',
    "python": 'echo "$STATUS"',
    "ray": """case "$2" in
        submit) touch "$HOME/began"; [ "$STATUS" = running ] && exec sleep 60; [ "$STATUS" = 0 ];;
        stop) echo stop >>"$HOME/calls";;
    esac""",
}


@pytest.fixture
def sbatch(tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "raylrl", "SLURM_JOB_NODELIST": "node", "RAYLRL_STORAGE": "/runs"}
    environment = slurm | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    return lambda status: subprocess.Popen(["bash", SCRIPT], env=environment | {"STATUS": status})


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_run_that_ends_by_itself_is_not_queued_again(sbatch, tmp_path, status):
    assert sbatch(str(status)).wait(30) == status and not (tmp_path / "calls").read_text()


def test_a_run_that_crashes_is_queued_again_three_times(sbatch, tmp_path):
    assert [sbatch(status).wait(30) for status in ("-9", "", "137", "-9")] == [0, 0, 0, 1]
    assert (tmp_path / "calls").read_text() == "requeue 7\n" * 3


def test_before_the_time_limit_the_run_is_stopped_and_then_queued_again(sbatch, tmp_path):
    assert "#SBATCH --signal=B:USR1@" in SCRIPT.read_text()
    job = sbatch("running")
    while not (tmp_path / "began").exists() and job.poll() is None:
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 0 and (tmp_path / "calls").read_text() == "stop\nrequeue 7\n"

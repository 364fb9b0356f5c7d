"""Short versions of the trials in benchmarks/trials, each of which exits 1 unless its promise holds."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
OWN_MOUNTS = "unshare", "--mount"


def trial(name, *flags, before=()):
    command = [*before, sys.executable, "-m", f"benchmarks.trials.{name}", *flags]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def test_a_run_survives_faults_during_prefetch_and_trains_on_each_row_once_an_epoch():
    if sys.platform != "linux" or subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for its small disk, as under scripts/loopback")
    assert trial("faults", "--short", before=OWN_MOUNTS)["faults"] == 5


def test_a_killed_run_ends_bit_for_bit_as_one_that_was_not():
    found = trial("resume", "--case=grpo", "--kills=step")
    assert found["resumed_from"][0].startswith("step-")
    assert "final/policy/model.safetensors" in found["identical"]


@pytest.mark.long
def test_memory_levels_off_over_300_steps_with_a_slow_learner():
    assert trial("soak", "--steps=300")["steps"] == 300

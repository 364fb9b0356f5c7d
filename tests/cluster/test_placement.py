import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.slow
@pytest.mark.long
def test_a_paper_profile_and_a_large_example_are_placed_on_a_gpu_cluster_scaled_to_zero():
    command = [sys.executable, "-m", "benchmarks.trials.placement", "learn2ask", ROOT / "cluster/7b-16gpu.yaml"]
    command.append("learn2ask-in-turns")
    lines = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    assert [(placement["gpus"], placement["nodes"]) for placement in map(json.loads, lines)] == [
        (8, 1),
        (16, 2),
        (16, 2),
    ]

"""The commands for someone's first card. They compare zeros here, so these tests show only that they run."""

import json
import sys

import pytest

from tests.cuda.stand_in.machine import A100, H100, RTX_4090

LONG = pytest.mark.long


def selftest(machine, *words):
    """Each check's status, by its name."""
    print(machine.run(sys.executable, "-m", "raylrl", "selftest", *words))
    report = json.loads((machine.folder / "raylrl-selftest.json").read_text())
    assert all(card.startswith(machine.card.name) for card in report["nodes"][0]["cards"])
    return {check["check"]: check["status"] for check in report["checks"]}


@pytest.mark.parametrize("card", [H100, A100, RTX_4090], ids=str)
def test_the_learners_checks_reach_their_comparisons(machine_with, card):
    statuses = selftest(machine_with(card), "only=learner")
    assert set(statuses.values()) == {"passed"} and "compiled head" in statuses


@LONG
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("card", "count"), [(H100, 1), (A100, 2), (RTX_4090, 1)], ids=str)
def test_every_other_check_reaches_its_comparison(machine_with, card, count):
    statuses = selftest(machine_with(card, count), "only=transformers,vllm,run")
    left_out = {name.partition(": ")[2] for name, status in statuses.items() if status != "passed"}
    assert left_out == ({"broadcast", "killed engine"} if count == 1 else set())


@LONG
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("card", [H100, RTX_4090], ids=str)
def test_the_gpu_benchmark_times_both_learners_and_trains(machine_with, card):
    machine = machine_with(card)
    try:
        machine.run(sys.executable, "-m", "benchmarks.gpu", "--minutes=25", "--only", "learner", "learn2ask")
    finally:
        text = (machine.folder / "raylrl-gpu.json").read_text()
        print(text)
    parts = json.loads(text)["parts"]
    assert [row["learner"] for row in parts["learner"]["result"]] == ["raylrl", "raylrl", "transformers"]
    assert sum("time/step_s" in line for line in parts["learn2ask"]["result"]) == 6

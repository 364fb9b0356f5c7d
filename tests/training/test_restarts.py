from types import SimpleNamespace

import pytest

from raylrl.cluster.waiting import Wait
from raylrl.errors import RoleFailure, RunError
from raylrl.training import restarts
from tests.support.local import job_of


async def attempts_until_the_end(monkeypatch, script):
    """In the script, "bug" and "spot" each end an attempt, and "commit" is a new checkpoint."""
    events, seen = iter(script), SimpleNamespace(commits=0, attempts=0)

    async def attempt(*arguments):
        seen.attempts += 1
        for event in events:
            if event != "commit":
                raise Wait("The learner of policy", nodes=[event]).death("its last words")
            seen.commits += 1

    async def is_node_lost(node):
        return node == "spot"

    monkeypatch.setattr(restarts, "_attempt", attempt)
    monkeypatch.setattr(restarts, "is_node_lost", is_node_lost)
    monkeypatch.setattr("raylrl.cluster.waiting.node_name", str)
    settings, budget = job_of("recovery={retries: 1, node_retries: 3}").settings, SimpleNamespace(overrun=lambda: None)
    run = SimpleNamespace(settings=settings, budget=budget, resume_point=lambda: f"step {seen.commits}")
    await restarts.run_with_restarts(run, None)
    return seen.attempts


async def test_lost_nodes_have_their_own_budget_and_a_checkpoint_renews_both(monkeypatch):
    assert await attempts_until_the_end(monkeypatch, ["spot", "bug", "spot", "spot", "commit"] * 2) == 9


@pytest.mark.parametrize(("script", "setting"), [(["bug", "spot", "bug"], "retries"), (["spot"] * 4, "node_retries")])
async def test_a_fault_that_repeats_ends_the_run_with_its_cause(monkeypatch, script, setting):
    with pytest.raises(RunError, match=rf"(?s)past step 0, and recovery\.{setting} are.*its last words") as caught:
        await attempts_until_the_end(monkeypatch, script)
    assert not isinstance(caught.value, RoleFailure)

from types import SimpleNamespace

import pytest

from raylrl.errors import RoleLost, RunError
from raylrl.stages import restarts
from raylrl.waiting import Wait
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
    monkeypatch.setattr("raylrl.waiting.node_name", str)
    history = SimpleNamespace(budget=SimpleNamespace(overrun=lambda: None), reached=lambda: f"step {seen.commits}")
    await restarts.see_through(job_of("recovery={retries: 1, node_retries: 3}"), history, None)
    return seen.attempts


async def test_lost_nodes_have_their_own_budget_and_a_checkpoint_renews_both(monkeypatch):
    assert await attempts_until_the_end(monkeypatch, ["spot", "bug", "spot", "spot", "commit"] * 2) == 9


@pytest.mark.parametrize(("script", "setting"), [(["bug", "spot", "bug"], "retries"), (["spot"] * 4, "node_retries")])
async def test_a_fault_that_repeats_ends_the_run_with_its_cause(monkeypatch, script, setting):
    with pytest.raises(RunError, match=rf"(?s)past step 0, and recovery\.{setting} are.*its last words") as caught:
        await attempts_until_the_end(monkeypatch, script)
    assert not isinstance(caught.value, RoleLost)

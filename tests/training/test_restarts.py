from types import SimpleNamespace

import pytest

from raylrl.cluster.waiting import PendingRequest
from raylrl.errors import LearnerFailure, RoleFailure, RunError
from raylrl.store.checkpoints import MAIN_STAGE, RunState
from raylrl.training import restarts
from tests.support.local import job_of


async def attempts_until_the_end(monkeypatch, script, stage=MAIN_STAGE, retries=1):
    """Each attempt's pools. In the script, "commit" is a new checkpoint, and any other word ends an attempt."""
    events, seen = iter(script), SimpleNamespace(commits=0, pools=[])

    async def attempt(run, train, pools, progress):
        seen.pools.append(pools)
        for event in events:
            if event != "commit":
                failure = PendingRequest("The learner of policy", nodes=[event]).death_error("its last words")
                raise failure if event == "other" else LearnerFailure(failure)
            seen.commits += 1

    async def is_node_lost(node):
        return node == "spot"

    monkeypatch.setattr(restarts, "_attempt", attempt)
    monkeypatch.setattr(restarts, "delete_merged_warmup_models", lambda run: None)
    monkeypatch.setattr(restarts, "is_node_lost", is_node_lost)
    monkeypatch.setattr("raylrl.cluster.waiting.node_name", str)
    job = job_of(f"recovery={{retries: {retries}, node_retries: 3}}")
    budget = SimpleNamespace(exceeded_limit_message=lambda: None)
    run = SimpleNamespace(job=job, settings=job.settings, budget=budget, resume_point=lambda: f"step {seen.commits}")
    run.last_checkpoint = SimpleNamespace(state=RunState(stage=stage))
    await restarts.run_with_restarts(run, None)
    return seen.pools


async def test_lost_nodes_have_their_own_budget_and_a_checkpoint_renews_both(monkeypatch):
    assert len(await attempts_until_the_end(monkeypatch, ["spot", "bug", "spot", "spot", "commit"] * 2)) == 9


@pytest.mark.parametrize(
    ("fault", "stage", "are_kept"),
    [("bug", MAIN_STAGE, True), ("spot", MAIN_STAGE, False), ("other", MAIN_STAGE, False), ("bug", "warmup", False)],
)
async def test_the_pools_outlast_only_a_learner_that_fails_in_rl_on_a_live_node(monkeypatch, fault, stage, are_kept):
    stopped = []
    monkeypatch.setattr(restarts.ModelPools, "stop_all", lambda pools: stopped.append(pools))
    first, second = await attempts_until_the_end(monkeypatch, [fault], stage)
    assert stopped == ([first] if are_kept else [first, second]) and (first is second) == are_kept


async def test_a_learner_that_fails_again_before_the_next_checkpoint_gets_new_pools(monkeypatch):
    first, second, third, fourth = await attempts_until_the_end(monkeypatch, ["bug", "commit", "bug", "bug"], retries=2)
    assert first is second is third is not fourth


@pytest.mark.parametrize(("script", "setting"), [(["bug", "spot", "bug"], "retries"), (["spot"] * 4, "node_retries")])
async def test_a_fault_that_repeats_ends_the_run_with_its_cause(monkeypatch, script, setting):
    with pytest.raises(RunError, match=rf"(?s)step 0\b.*recovery\.{setting}\b.*its last words") as caught:
        await attempts_until_the_end(monkeypatch, script)
    assert not isinstance(caught.value, RoleFailure)

from types import SimpleNamespace

import pytest

from raylrl.config.supervision import BudgetSettings
from raylrl.store import budget as module
from raylrl.store.budget import Budget
from raylrl.store.checkpoints import Spent


@pytest.mark.parametrize(("name", "limit"), [("hours", 5), ("gpu_hours", 30), ("judge_tokens", 130)])
def test_a_budget_counts_on_from_the_latest_record_of_earlier_starts(monkeypatch, name, limit):
    clock = SimpleNamespace(hours=0, monotonic=lambda: clock.hours * 3600)
    monkeypatch.setattr(module, "time", clock)
    in_checkpoint = Spent(hours=1, gpu_hours=8, judge_tokens=50)
    in_lock = Spent(hours=2, gpu_hours=18, judge_tokens=90)
    budget = Budget(BudgetSettings(**{name: limit}), in_lock, in_checkpoint)
    budget.record_usage(gpus_held=8, judge_tokens=10)
    clock.hours = 1
    budget.record_usage(gpus_held=2, judge_tokens=20)
    assert budget.spent() == Spent(hours=3, gpu_hours=26, judge_tokens=120)
    assert not budget.exceeded_limit_message()
    clock.hours = 3
    budget.record_usage(gpus_held=0, judge_tokens=10)
    assert f"budget.{name}={limit} is spent" in budget.exceeded_limit_message()

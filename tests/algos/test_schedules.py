import pytest

from raylrl.algos.schedules import learning_rate


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 4, 4, 4, 4]), ("linear", [2, 4, 4, 8 / 3, 4 / 3]), ("cosine", [2, 4, 4, 3, 1])],
)
def test_rate_ramps_up_then_follows_the_schedule(schedule, rates):
    assert [learning_rate(4, step, 5, schedule=schedule, ramp_steps=2) for step in range(1, 6)] == pytest.approx(rates)

from collections import Counter

import pytest

from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.records import SET_ASIDE_COUNTER, Episode, Reply, Usage
from raylrl.rollout.outage import OutageWatch

GOOD, UNASKED = {"verdict": "1"}, {}
DOWN = {"judge_failure": "timed out"}
UNREADABLE = {"verdict": "?", "judge_failure": "no score"}


def episode(replies, **fields):
    return Episode("", "", {}, [Reply("policy", "", "stop", **reply_fields) for reply_fields in replies], **fields)


def held_back(watch, *steps):
    return [watch.record_step([episode(replies)]) is not None for replies in steps]


def test_an_outage_holds_back_even_replies_that_needed_no_verdict_until_the_judge_returns():
    steps = [UNASKED], [DOWN, UNASKED], [UNASKED], [GOOD, DOWN]
    assert held_back(OutageWatch(Settings()), *steps) == [False, True, True, False]


def test_unreadable_verdicts_hold_back_only_their_own_step():
    assert held_back(OutageWatch(Settings()), [UNREADABLE, UNASKED], [UNASKED]) == [True, False]


def test_scoring_failures_as_zero_does_not_train_through_an_outage():
    assert held_back(OutageWatch(Settings(on_judge_failure="zero")), [UNREADABLE], [DOWN]) == [False, True]


def test_one_failure_of_a_judge_that_the_task_calls_by_hand_is_no_outage():
    failed = episode([DOWN], abort_reason="timed out")
    watch = OutageWatch(Settings())
    assert watch.record_step([failed])
    assert not watch.record_step([failed, episode([UNASKED], frozen_reply_count=1)])


def test_episodes_that_all_fail_before_any_reply_are_an_outage():
    assert "overloaded" in OutageWatch(Settings()).record_step([episode([], abort_reason="overloaded")])


@pytest.mark.parametrize(("steps", "at_last_step"), [([[DOWN], [DOWN]], False), ([[GOOD], [DOWN]], True)])
def test_an_outage_that_lasts_ends_the_run_with_its_cause(steps, at_last_step):
    watch = OutageWatch(Settings(judge_outage_steps=2))
    held_back(watch, steps[0])
    watch.raise_if_outage_lasts(at_last_step=at_last_step)
    held_back(watch, steps[1])
    with pytest.raises(RunError, match="timed out"):
        watch.raise_if_outage_lasts(at_last_step=at_last_step)


def test_a_step_that_fails_for_no_judges_fault_holds_back_no_later_one():
    watch = OutageWatch(Settings())
    assert not watch.record_step([episode([], abort_reason="KeyError", counts=Counter([SET_ASIDE_COUNTER]))])
    assert watch.record_step([episode([UNASKED], abort_reason="the sandbox is full")])
    assert held_back(watch, [UNASKED]) == [False]


def test_a_simulated_users_answers_hide_no_outage_of_the_judge():
    assert OutageWatch(Settings()).record_step([episode([DOWN, UNASKED], frozen_reply_count=3)])


@pytest.mark.parametrize(("kind", "is_outage"), [("too_long", False), ("timeout", True)])
def test_among_kept_verdicts_only_an_unreachable_judge_is_an_outage(kind, is_outage):
    usage = {"judge": Usage(reused_answers=9, failures=Counter([kind]))}
    replies = [GOOD | {"is_verdict_reused": True}, DOWN]
    assert bool(OutageWatch(Settings()).record_step([episode(replies, usage=usage)])) == is_outage

from raylrl.config.settings import Settings
from raylrl.records import Episode, Reply
from raylrl.rollout.outage import OutageWatch

GOOD, UNASKED = {"verdict": "1"}, {}
DOWN, UNREADABLE = {"judge_failure": "timed out"}, {"verdict": "?", "judge_failure": "no score"}


def held_back(watch, *steps):
    held = []
    for replies in steps:
        watch.observe([Episode("", "", {}, [Reply("policy", "", "stop", **fields) for fields in replies])])
        held.append(watch.cause is not None)
    return held


def test_an_outage_holds_back_even_replies_that_needed_no_verdict_until_the_judge_returns():
    steps = [UNASKED], [DOWN, UNASKED], [UNASKED], [UNREADABLE], [GOOD, DOWN]
    assert held_back(OutageWatch(Settings()), *steps) == [False, True, True, True, False]


def test_scoring_failures_as_zero_does_not_train_through_an_outage():
    assert held_back(OutageWatch(Settings(on_judge_failure="zero")), [UNREADABLE], [DOWN]) == [False, True]


def test_a_lasting_outage_is_fatal():
    watch = OutageWatch(Settings(judge_outage_steps=2))
    held_back(watch, [GOOD], [DOWN])
    assert not watch.is_fatal(at_last_step=True)
    held_back(watch, [DOWN])
    assert watch.is_fatal(at_last_step=False) and "timed out" in watch.cause

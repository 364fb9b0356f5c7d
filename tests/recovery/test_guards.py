import pytest

from raylrl.checkpoints.manifest import Manifest, RunState
from raylrl.checkpoints.shelf import Shelf
from raylrl.errors import RunError
from raylrl.records import Episode, Reply
from raylrl.recovery.guards import Guards
from tests.support.local import job_of


def episodes(*groups):
    replies = ([Reply("policy", "", "stop", reward=it) for it in group] for group in groups)
    return [Episode(str(number), "row", {}, each) for number, each in enumerate(replies)]


def guards_of(*words, streaks=()):
    return Guards(job_of("guards.warn_steps=2", "guards.stop_steps=4", *words).settings, {"policy": 2.0}, dict(streaks))


WELL = {"policy/logprob_gap": 0.19, "policy/entropy_sampled": 0.05}, episodes([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("figures", "groups", "diagnosis"),
    [
        ({"policy/logprob_gap": 0.3}, WELL[1], "far from the learner's. The gap is 0.3"),
        ({"policy/entropy_sampled": 0.03}, WELL[1], "collapsed. It is 0.03, and began at 2"),
        ({"policy/nonfinite_updates": 1}, WELL[1], "has not been finite"),
        ({}, episodes([0, 0], [1, 1], [2, None]), "rewards have had no signal"),
    ],
)
def test_a_sign_that_lasts_gives_a_warning_and_then_a_stop(capsys, figures, groups, diagnosis):
    guards, told = guards_of(), []
    for step in [(figures, groups), WELL, *[(figures, groups)] * 3]:
        guards.check(*step, steps=100)
        told.append(diagnosis in capsys.readouterr().err)
    assert told == [False, False, False, True, False]
    with pytest.raises(RunError, match=f"For 4 steps.*{diagnosis}"):
        guards.check(figures, groups, steps=100)


def test_ppo_compares_rewards_across_rows_and_the_stop_can_be_turned_off(capsys):
    ppo, lenient = guards_of("algo=ppo"), guards_of("guards.stop_steps=0")
    for _ in range(9):
        ppo.check({}, episodes([0], [1]), steps=100)
        lenient.check({}, episodes([1, 1]), steps=100)
    assert capsys.readouterr().err.count("no signal") == 1


def test_a_restart_keeps_the_streak_and_the_last_healthy_checkpoint_outlasts_it(tmp_path):
    shelf, streaks, collapsed = Shelf(str(tmp_path)), {}, ({"policy/entropy_sampled": 0.03}, WELL[1])
    for step, seen in enumerate([WELL, WELL, collapsed, collapsed, collapsed]):
        streaks = guards_of(streaks=streaks).streaks_after(*seen)
        state = RunState(stage="step", step=step, streaks=streaks)
        shelf.commit(Manifest(state=state, settings={}, inputs={}, policies=[], models={}))
        shelf.prune(keep=1)
    assert shelf.names() == ["step-000001", "step-000004"] and Shelf(str(tmp_path)).last_healthy() == "step-000001"
    with pytest.raises(RunError, match="For 4 steps"):
        guards_of(streaks=shelf.latest().state.streaks).check(*collapsed, steps=100)

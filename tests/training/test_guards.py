import pytest

from raylrl.errors import RunError
from raylrl.records import Episode, Reply
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import Checkpoint, RunState
from raylrl.training.guards import Guards
from tests.support.local import job_of
from tests.support.messages import lines_naming, naming


def episodes(*groups):
    episodes = []
    for number, rewards in enumerate(groups):
        replies = [Reply("policy", "", "stop", reward=reward) for reward in rewards]
        episodes.append(Episode(str(number), "row", {}, replies))
    return episodes


def guards_of(*words, streaks=(), checkpoints=None):
    settings = job_of("guards.warn_steps=2", "guards.stop_steps=4", *words).settings
    return Guards(settings, RunState(first_entropies={"policy": 2.0}, streaks=dict(streaks)), 100, checkpoints)


def step(guards, metrics, episodes):
    guards.record_step(metrics, episodes)
    guards.warn_or_stop()
    return guards.state_to_save["streaks"]


WELL = {"policy/logprob_gap": 0.19, "policy/entropy_sampled": 0.05}, episodes([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("metrics", "groups", "facts"),
    [
        ({"policy/logprob_gap": 0.3}, WELL[1], ["log-probs", "policy", "gap", "0.3", "guards.max_logprob_gap"]),
        ({"policy/entropy_sampled": 0.03}, WELL[1], ["entropy", "policy", "collapsed", "0.03", "2"]),
        ({"policy/nonfinite_updates": 1}, WELL[1], ["gradient", "policy", "finite"]),
        ({}, episodes([0, 0], [1, 1], [2, None]), ["rewards", "no signal"]),
    ],
)
def test_a_sign_that_lasts_gives_a_warning_and_then_a_stop(capsys, metrics, groups, facts):
    guards, told = guards_of(), []
    for seen in [(metrics, groups), WELL, *[(metrics, groups)] * 3]:
        step(guards, *seen)
        told.append(bool(lines_naming(capsys.readouterr().err, *facts)))
    assert told == [False, False, False, True, False]
    with pytest.raises(RunError, match=naming("4 steps", *facts)):
        step(guards, metrics, groups)


def test_ppo_compares_rewards_across_rows_and_the_stop_can_be_turned_off(capsys):
    ppo, lenient = guards_of("algo=ppo"), guards_of("guards.stop_steps=0")
    for _ in range(9):
        step(ppo, {}, episodes([0], [1]))
        step(lenient, {}, episodes([1, 1]))
    assert capsys.readouterr().err.count("no signal") == 1


def test_a_restart_keeps_the_streak_and_the_last_healthy_checkpoint_outlasts_it(tmp_path):
    store = CheckpointStore(str(tmp_path))
    streaks = {}
    collapsed = ({"policy/entropy_sampled": 0.03}, WELL[1])
    for number, seen in enumerate([WELL, WELL, collapsed, collapsed, collapsed]):
        streaks = step(guards_of(streaks=streaks), *seen)
        state = RunState(stage="step", step=number, streaks=streaks)
        store.commit(Checkpoint(state=state, settings={}, inputs={}, policies=[], models={}))
        store.prune(keep=1)
    assert store.names() == ["step-000001", "step-000004"]
    assert CheckpointStore(str(tmp_path)).last_healthy() == "step-000001"
    with pytest.raises(RunError, match=naming("4 steps", "step-000001", "kept")):
        step(guards_of(streaks=store.latest().state.streaks, checkpoints=store), *collapsed)

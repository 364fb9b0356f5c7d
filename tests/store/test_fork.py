import pytest
import torch

from raylrl.commands.arguments import load_job
from raylrl.commands.selftest.tiny import random_groups
from raylrl.errors import UsageError
from raylrl.records import Batch
from raylrl.store.output import Output
from raylrl.store.run import Run
from tests.support.checkpoints import checkpointer_of, run_of
from tests.support.learner import trainer_of, weights_of
from tests.support.local import PLAIN_TASK, job_of

pytestmark = pytest.mark.usefixtures("process_group")


async def saved_run(llama, output, steps, *words):
    job = job_of(f"models.policy.path={llama}", f"output={output}", "data.train=rows", *words, task=PLAIN_TASK)
    run, trainer = run_of(job), trainer_of(llama)
    run.folder.write_settings(job.settings, {}, job.user_settings)
    for step in range(1, steps + 1):
        trainer.step(Batch("rl", random_groups(seed=step), 1e-2))
        run.folder.add_metrics({"step": step, "time/step_s": 1})
    run.advance_state(stage="step", step=steps, rows_trained=8 * steps, layout="some")
    checkpointer = checkpointer_of(run, {"policy": trainer})
    checkpointer.weights_match_state = True
    await checkpointer.save()
    return trainer


def forked(*words):
    job = load_job(list(map(str, words)), lambda: 0)
    run = Run(job, Output(job.settings, "test", may_resume=True))
    with run.locked():
        return run


async def test_a_fork_has_its_parents_optimiser_and_settings_but_for_any_others_and_outlasts_it(llama, tmp_path):
    parent = await saved_run(llama, tmp_path / "parent", 2, "batch.prompts=3", "seed=4")
    run = forked(f"start_from={tmp_path}/parent@2", f"output={tmp_path}/fork", "seed=5", "algo=dapo", "kl.coef=0.1")
    settings = run.settings
    assert (settings.batch.prompts, settings.seed, settings.loss.clip_high, run.state.step) == (3, 5, 0.28, 2)
    (tmp_path / "parent").rename(tmp_path / "gone")
    child = trainer_of(llama, "kl.coef=0.1")
    await checkpointer_of(run, {"policy": child}).restore("policy")
    metrics = [trainer.step(Batch("rl", random_groups(seed=9), 1e-2)) for trainer in (parent, child)]
    torch.testing.assert_close(weights_of(child), weights_of(parent), rtol=0, atol=0)
    assert metrics[1]["kl"] == 0  # Its reference is where it began.


@pytest.mark.parametrize(
    ("step", "word", "cause"),
    [
        ("2", "models.policy.lora.rank=4", "lora.rank was 0"),
        ("2", "algo=ppo", "value head"),
        ("1", "seed=0", "from: 2"),
    ],
)
async def test_a_fork_that_cannot_have_those_weights_is_refused_and_leaves_nothing(llama, tmp_path, step, word, cause):
    await saved_run(llama, tmp_path / "parent", 2)
    with pytest.raises(UsageError, match=cause):
        forked(f"start_from={tmp_path}/parent@{step}", f"output={tmp_path}/fork", word)
    assert not list((tmp_path / "fork").glob("*"))


async def test_only_a_run_that_never_made_a_step_accepts_any_new_setting(llama, tmp_path):
    await saved_run(llama, tmp_path / "idle", 0)
    assert forked(f"output={tmp_path}/idle").last_checkpoint
    assert not forked(f"output={tmp_path}/idle", "seed=1").last_checkpoint
    await saved_run(llama, tmp_path / "busy", 1)
    with pytest.raises(UsageError, match="seed was 0"):
        forked(f"output={tmp_path}/busy", "seed=1")


async def test_a_secret_that_was_not_stored_is_asked_for(llama, tmp_path):
    await saved_run(llama, tmp_path, 1, "models.judge.url=http://localhost/v1?key=abc")
    with pytest.raises(UsageError, match=r"models\.judge\.url holds a secret"):
        forked(f"output={tmp_path}")
    assert "abc" not in (tmp_path / "run.json").read_text()


async def test_a_fork_on_other_rows_has_only_those_and_keeps_the_evaluation(llama, tmp_path):
    await saved_run(llama, tmp_path / "parent", 2, "data.train=[a,b]", "data.eval=held")
    data = forked(f"start_from={tmp_path}/parent", f"output={tmp_path}/fork", "data.train=[c,d]").settings.data
    assert list(data.train) == ["c", "d"] and data.eval == "held"


async def test_a_fork_that_never_began_is_made_anew_and_one_that_did_keeps_its_parent(llama, tmp_path):
    for name, steps in (("early", 1), ("late", 2)):
        await saved_run(llama, tmp_path / name, steps)
    assert forked(f"start_from={tmp_path}/late", f"output={tmp_path}/fork").state.step == 2
    run = forked(f"start_from={tmp_path}/early", f"output={tmp_path}/fork", "seed=3")
    assert run.state.step == 1
    run.folder.write_settings(run.settings, {}, run.job.user_settings)
    with pytest.raises(UsageError, match="did not start from"):
        forked(f"start_from={tmp_path}/late", f"output={tmp_path}/fork")

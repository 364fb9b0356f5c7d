import pytest

from raylrl.commands.arguments import load_job
from raylrl.store.output import Output
from raylrl.store.run import Run
from tests.support.checkpoints import checkpointer_of, run_of
from tests.support.learner import trainer_of
from tests.support.local import PLAIN_TASK


@pytest.mark.parametrize("is_fork", [False, True])
@pytest.mark.parametrize(("coef", "expected"), [(0.1, {"policy": 0.7}), (0.2, {})])
async def test_a_changed_kl_coef_replaces_the_adapted_one(llama, tmp_path, process_group, is_fork, coef, expected):
    words = [f"task={PLAIN_TASK}", f"models.policy.path={llama}", "data.train=rows", "kl.target=5"]
    run = run_of(load_job([*words, "kl.coef=0.1", f"output={tmp_path}/run"], lambda: 0))
    run.folder.write_settings(run.settings, {}, run.job.user_settings)
    run.advance_state(stage="step", step=1, kl_coefs={"policy": 0.7})
    checkpointer = checkpointer_of(run, {"policy": trainer_of(llama)})
    checkpointer.weights_match_state = True
    await checkpointer.save()

    place = [f"start_from={tmp_path}/run@1", f"output={tmp_path}/fork"] if is_fork else [f"output={tmp_path}/run"]
    job = load_job([*words, f"kl.coef={coef}", *place], lambda: 0)
    later = Run(job, Output(job.settings, "test", may_resume=True))
    with later.locked():
        assert later.state.kl_coefs == expected

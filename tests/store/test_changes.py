import re
import shutil

import pytest

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import Source, read_sources
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.changes import check_resume_changes
from raylrl.store.checkpoints import Checkpoint, RunState
from raylrl.store.folder import RunFolder
from tests.support.checkpoints import run_of
from tests.support.local import PLAIN_TASK, job_of, write_lines


@pytest.fixture
def resume(llama, tmp_path):
    """Resumes a run that has made four steps, and gives the changes that it tells of."""
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(4)])
    first_settings = {"output": tmp_path / "run", "data.train": rows, "models.policy.path": llama, "steps": 8}

    def read(changes):
        job = job_of(*(f"{key}={value}" for key, value in (first_settings | changes).items()), task=PLAIN_TASK)
        return run_of(job, read_sources(job))

    run = read({})
    run.advance_state(stage="step", step=4)
    run.checkpoints.commit(run.new_checkpoint())
    return lambda changes: read(changes).changes


def test_where_and_how_long_a_run_trains_may_change(resume):
    assert resume({}) == []
    steps_change, workers_change = resume({"steps": 12, "models.policy.learner.workers": 3})
    assert re.match(r"steps was 8\b.* 12$", steps_change)
    assert re.match(r"models\.policy\.learner\.workers was 1\b.* 3$", workers_change)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("seed", 1),
        ("algo", "ppo"),
        ("batch.prompts", 3),
        ("models.policy.lora.rank", 4),
        ("data.eval_fraction", 0.5),
        ("kl.coef", 0.1),
        ("checkpoint.every", 0),
        ("steps", 3),
    ],
)
def test_a_setting_that_cannot_change_is_refused_by_name(resume, key, value):
    with pytest.raises(UsageError, match=rf"{key} (was|is) "):
        resume({key: value})


def test_rows_and_models_may_move_but_not_change(resume, llama, tmp_path):
    moved = {"models.policy.path": shutil.copytree(llama, tmp_path / "moved")}
    moved["data.train"] = shutil.copy(tmp_path / "rows.jsonl", tmp_path / "moved.jsonl")
    assert resume(moved) == []

    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    save(model, tmp_path / "moved")
    write_lines(tmp_path / "moved.jsonl", [{"messages": f"question {n}"} for n in (0, 1, 3, 2)])
    with pytest.raises(UsageError, match=r"data\.train does not give.*models\.policy\.path does not give"):
        resume(moved)


def test_a_resume_that_would_shuffle_other_rows_is_refused():
    job = job_of(task=PLAIN_TASK)
    items = [Item(str(n), {"messages": str(n)}) for n in range(20)]
    state = RunState(stage="step", step=1, rows_trained=8, layout=build_dataset(job, Source("", items)).layout_digest)
    assert build_dataset(job, Source("moved", items)).resumed(state, job.settings).steps == 30
    with pytest.raises(UsageError, match=r"other rows.*skipped.*held out"):
        build_dataset(job, Source("", items[1:])).resumed(state, job.settings)


def test_a_run_is_not_finished_until_its_last_evaluation_is():
    job = job_of("steps=2")
    data = build_dataset(job, Source("", [Item(str(n), {"session_id": n}) for n in range(20)]))
    states = [
        RunState(stage="step", step=step, is_evaluated=is_evaluated)
        for step, is_evaluated in ((1, True), (2, False), (2, True))
    ]
    assert [data.is_finished(state) for state in states] == [False, False, True]


def test_a_run_resumes_under_a_new_plan_and_keeps_the_models_and_contexts_that_its_profile_gave_it(llama, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(4)])
    words = f"output={tmp_path / 'run'}", f"data.train={rows}", "gpu_memory_gb=80"
    first = fit_to_gpus(
        job_of(*words, "gpus=1", f"models.policy={{path: {llama}, max_model_len: 999}}", task=PLAIN_TASK)
    )
    run = run_of(first, read_sources(first))
    run.advance_state(stage="step", step=4)
    run.checkpoints.commit(run.new_checkpoint())
    RunFolder(tmp_path / "run").write_settings(first.settings, {})

    second = fit_to_gpus(job_of(*words, "gpus=8", task=PLAIN_TASK))
    policy = second.settings.models["policy"]
    changes = run_of(second, read_sources(second)).changes
    assert (second.settings.profile, policy.path, policy.max_model_len) == ("gpu", str(llama), 999)
    assert policy.learner.workers + policy.replicas == 8
    assert "kv_cache_memory_bytes" not in policy.engine_kwargs
    assert any(change.startswith("models.policy.replicas was 1") for change in changes)


def test_a_run_whose_settings_were_masked_by_other_rules_resumes():
    def settings(eos_token, key):
        return {
            "models": {
                "judge": {"chat_template_kwargs": {"eos_token": eos_token}, "extra_body": {"in": [{"api_key": key}]}}
            }
        }

    stored = Checkpoint(state=RunState(), settings=settings("***", "hunter2"), inputs={}, policies=[], models={})
    assert check_resume_changes(stored, settings("</s>", "***"), {}) == []


@pytest.mark.parametrize("asked", [None, {}], ids=["0.1.0", "later"])
def test_a_run_keeps_the_recipe_that_it_began_with_though_that_is_tuned_anew(asked, tmp_path):
    words = ("profile=cpu", f"output={tmp_path}")
    folder = RunFolder(tmp_path)
    today = job_of(*words, task="gsm8k").settings
    batch = today.batch.model_copy(update={"prompts": 3})
    earlier = today.model_copy(update={"prompts": {}, "batch": batch})
    assert today.prompts and today.batch.prompts != 3
    folder.write_settings(earlier, {}, asked)

    resumed = job_of(*words, task="gsm8k")
    assert resumed.settings == earlier
    assert "\\boxed" in resumed.task.prompts["instruction"]
    assert job_of(*words, "batch.prompts=5", task="gsm8k").settings.batch.prompts == 5
    folder.write_settings(earlier, {}, {"batch": {"prompts": 3}})
    assert job_of(*words, task="gsm8k").settings.batch == today.batch

"""What a run hands on to its forks and exports: the rows that it held out, trained on, retired, and has yet to take."""

import json
import shutil
from collections import Counter

import pytest

from raylrl.commands import evaluate
from raylrl.commands.arguments import load_job
from raylrl.data.order import shuffled_batches
from raylrl.errors import UsageError
from raylrl.rows.dataset import build_run_dataset
from raylrl.rows.sources import read_sources
from raylrl.store.output import Output
from raylrl.store.run import Run
from tests.support.local import job_of, said, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import tiny

REWARD = "reward=examples/rewards.py:correct"


def questions(numbers, spell=str):
    return [{"prompt": spell(f"question {number}"), "answer": str(number)} for number in numbers]


def numbers(items):
    return [int(item.row["answer"]) for item in items]


def begun(*words):
    """A run and its rows, as they stand before its first step."""
    job = load_job(list(map(str, words)), lambda: 0)
    sources = read_sources(job)
    run = Run(
        job,
        Output(job.settings, "test", may_resume=True),
        {source.setting_key: source.rows_digest for source in sources},
    )
    with run.locked():
        data = build_run_dataset(run, sources)
    run.state = run.state.replace(layout=data.layout_digest, split=data.split)
    return run, data


def saved(run, steps, **state):
    """Commits a checkpoint with no weights, as if the run had made that many more steps."""
    rows = run.state.rows_trained + steps * run.settings.batch.prompts
    run.advance_state(stage="step", step=run.state.step + steps, rows_trained=rows, **state)
    run.folder.write_settings(run.settings, {}, run.job.user_settings)
    run.checkpoints.commit(run.new_checkpoint())


def taken(run, data, count):
    """The rows that the run takes next."""
    first, seeds = run.state.rows_trained, run.state.earlier_seeds
    return next(shuffled_batches(data.train, count, first + count, run.settings.seed, skip=first, earlier_seeds=seeds))


@pytest.fixture
def files(tmp_path):
    return {
        "rows": write_lines(tmp_path / "rows.jsonl", questions(range(200))),
        "respelled": write_lines(tmp_path / "respelled.jsonl", questions(range(199, -1, -1), said)),
        "more": write_lines(tmp_path / "more.jsonl", questions(range(400))),
        "other": write_lines(tmp_path / "other.jsonl", questions(range(1000, 1100))),
    }


@pytest.fixture
def started(llama, tmp_path, files):
    def start(name, *words):
        data = "task=prompts", REWARD, f"data.train={files['rows']}"
        return begun(*data, *tiny(llama), "steps=900", "batch.prompts=10", f"output={tmp_path / name}", *words)

    return start


@pytest.fixture
def exported(llama, tmp_path):
    def export(run):
        folder = shutil.copytree(llama, tmp_path / f"export of {run.output.local_folder.name}")
        (folder / "raylrl.json").write_text(json.dumps({"format": 1, "split": run.state.split}))
        return folder

    return export


def evaluated(model, rows):
    job = job_of(REWARD, *tiny(model), f"data.train={rows}", task="prompts", command="eval")
    return numbers(evaluate.rows_for(job, read_sources(job)))


def test_an_export_is_evaluated_on_what_its_run_held_out_however_that_is_spelled(started, exported, files):
    run, data = started("run", "data.eval_fraction=0.3")
    assert sorted(evaluated(exported(run), files["respelled"])) == numbers(data.eval)


@pytest.mark.parametrize("word", ["data.eval={other}", "eval.every=0"])
def test_an_export_whose_run_held_nothing_out_is_evaluated_only_on_new_rows(started, exported, files, word):
    model = exported(started("run", word.format(**files))[0])
    with pytest.raises(UsageError, match=r"trained on every"):
        evaluated(model, files["respelled"])
    assert min(evaluated(model, files["more"])) >= 200
    with pytest.raises(UsageError, match=r"trained on every"):
        started("next", f"models.policy.path={model}")


def test_a_named_set_is_evaluated_as_it_is_and_its_trained_rows_are_counted(started, exported, files, capsys):
    model = exported(started("run", "eval.every=0")[0])
    _, data = started(
        "next", f"models.policy.path={model}", f"data.train={files['other']}", f"data.eval={files['more']}"
    )
    assert len(data.eval) == 64
    assert lines_naming(capsys.readouterr().err, "trained on 200 ", "data.eval")


def test_the_rows_of_every_earlier_stage_stay_out_of_the_evaluation_also_after_a_resume(started, exported, files):
    first = exported(started("first", "eval.every=0")[0])
    run, data = started("second", f"models.policy.path={first}", f"data.train={files['more']}")
    saved(run, 1)
    assert min(numbers(data.eval)) >= 200
    assert begun(f"output={run.output.destination}")[1].eval == data.eval
    assert evaluated(exported(run), files["more"]) == numbers(data.eval)


def test_a_fork_that_holds_out_more_is_not_evaluated_on_its_parents_rows_and_starts_its_epoch_anew(started, tmp_path):
    parent, before = started("parent")
    saved(parent, 5)
    fork, data = begun(f"start_from={tmp_path}/parent", f"output={tmp_path}/fork", "data.eval_fraction=0.5")
    assert data.eval == before.eval and fork.state.rows_trained == 0


@pytest.mark.parametrize("is_mixed", [False, True])
def test_forks_with_other_seeds_finish_the_epoch_in_another_order(started, tmp_path, files, is_mixed):
    mixture = [f"data.train=[{files['rows']},{files['other']}]"] if is_mixed else []
    run, data = started("0", "eval.every=0", *mixture)
    seen = []
    for seed in (1, 2):
        seen += taken(run, data, 50)
        saved(run, 5)
        unforked = taken(run, data, 50)
        run, data = begun(f"start_from={tmp_path}/{seed - 1}", f"output={tmp_path}/{seed}", f"seed={seed}")
        assert taken(run, data, 50) != unforked
    seen += taken(run, data, 2 * len(data.train) - 100)
    assert set(Counter(numbers(seen[: len(data.train)])).values()) == {1}
    assert set(Counter(numbers(seen)).values()) == {2}


@pytest.mark.parametrize(
    ("word", "is_kept"),
    [
        ("seed=1", True),
        ("models.policy.lr=0.1", True),
        ("reward=examples/rewards.py:brief", False),
        ("reward_weights=2", False),
        ("system_prompt=Think.", False),
        ("retire.reward=2", False),
    ],
)
def test_a_fork_keeps_retired_rows_only_if_it_scores_them_alike(started, tmp_path, word, is_kept):
    saved(started("parent", "retire.reward=1")[0], 1, retired=["0123456789abcdef"])
    fork, _ = begun(f"start_from={tmp_path}/parent", f"output={tmp_path}/fork", word)
    assert bool(fork.state.retired) == is_kept

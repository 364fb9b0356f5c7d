"""A run of an earlier release resumes, though other rows of its unchanged files are valid now."""

import json
import random
from collections import Counter

import pytest

from raylrl.errors import UsageError
from raylrl.records import derive_seed, digest
from raylrl.rollout.retirement import RetiredRows
from raylrl.store.samples import row_hash
from raylrl.training.warmup import build_warmup_batches
from tests.store.test_lineage import REWARD, begun, numbers, saved
from tests.support.local import said, write_lines
from tests.support.runs import tiny

ROWS = 100
FRACTION = 0.2
SEED = 5
BY_HASH, BY_COUNT = None, SEED  # The rules of the releases at 8f72778 and at 68ff231.


def question(number, *, is_valid=True):
    return {"prompt": f"question {number}", "answer": str(number)} | ({} if is_valid else {"images": ["a.png"]})


def held_out_then(valid, seed, fraction=FRACTION):
    """As the earlier releases did it."""

    def rank(number):
        key = repr(f"question {number}")
        return derive_seed(seed, "hold out", key), derive_seed(key)

    ordered = sorted(valid, key=rank)
    below = sum(rank(number)[0] < fraction * 2**31 for number in valid)
    count = below if seed is BY_HASH else round(fraction * len(valid))
    return sorted(ordered[: min(max(count, 1), len(valid) - 1)])


def as_stored_then(run, valid, trained, split, **state):
    """Rewrites a run's records as an earlier release would have written them. `valid` has a list for each source."""
    saved(run, 2)
    folder = run.output.local_folder
    file = folder / "checkpoints/step-000002/checkpoint.json"
    checkpoint = json.loads(file.read_text())
    layout = digest([number in trained for number in valid["data.train"]])
    checkpoint["state"] |= {"layout": layout, "split": split, **state}
    if split and split["seed"] is BY_COUNT:
        del checkpoint["state"]["split"]
    for key, valid_rows in valid.items():
        checkpoint["inputs"][key] = f"{checkpoint['inputs'][key][:32]}-{len(valid_rows)}"
    checkpoint["settings"]["data"]["on_bad_row"] = "error"
    file.write_text(json.dumps(checkpoint))
    (folder / "run.json").write_text(json.dumps({"format": 1, "rows_train": len(trained)}))


def sampled(run, kind, rows):
    folder = run.output.local_folder / "samples" / kind
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "step-000002.jsonl", [{"row_id": f"rows.jsonl:{number + 1}"} for number in rows])


@pytest.fixture
def words(llama, tmp_path):
    rows = f"data.train={tmp_path}/rows.jsonl", "data.on_bad_row=skip", f"data.eval_fraction={FRACTION}"
    return "task=prompts", REWARD, *tiny(llama), *rows, f"seed={SEED}", "batch.prompts=5", f"output={tmp_path}/run"


@pytest.fixture
def earlier_run(words, tmp_path):
    def store(seed, skipped_then, skipped_now=(), *, count=ROWS, evaluated=None, **state):
        """`evaluated` is how many held-out rows its samples have. Returns the rows that it trained on and held out."""
        write_lines(tmp_path / "rows.jsonl", [question(n, is_valid=n not in skipped_now) for n in range(count)])
        valid = [number for number in range(count) if number not in skipped_then]
        held = held_out_then(valid, seed)
        trained = [number for number in valid if number not in held]
        run, _ = begun(*words)
        as_stored_then(run, {"data.train": valid}, trained, {"fraction": FRACTION, "seed": seed}, **state)
        if evaluated:
            sampled(run, "eval", held[:evaluated])
            sampled(run, "", trained[:10])
        return set(trained), set(held)

    return store


@pytest.mark.parametrize("seed", [BY_HASH, BY_COUNT])
@pytest.mark.parametrize("evaluated", [None, 4, ROWS])
@pytest.mark.parametrize(("added", "removed"), [(25, 0), (0, 8), (8, 8)])
def test_no_row_changes_sides(earlier_run, words, capsys, seed, evaluated, added, removed):
    changed = random.Random(1).sample(range(ROWS), added + removed)
    trained, held = earlier_run(seed, changed[:added], changed[added:], evaluated=evaluated)
    run, data = begun(*words)
    assert capsys.readouterr().err.count("earlier release began") == 1
    assert not held & set(numbers(data.train)) and not trained & set(numbers(data.eval))
    assert data.eval and len(data.train) > ROWS / 2
    if evaluated:
        assert set(numbers(data.eval)) == set(sorted(held)[:evaluated]) - set(changed[added:])
    if seed is BY_HASH or evaluated == ROWS:
        assert trained - set(changed[added:]) <= set(numbers(data.train))
    saved(run, 1)
    _, again = begun(*words)
    assert (again.eval, list(again.train)) == (data.eval, list(data.train))
    assert "earlier release" not in capsys.readouterr().err


def test_the_one_row_that_a_small_run_was_made_to_hold_out_stays_so(earlier_run, words):
    by_hash = held_out_then(range(12), BY_HASH)
    _, held = earlier_run(BY_HASH, by_hash, count=12)
    assert held.isdisjoint(by_hash) and held.isdisjoint(numbers(begun(*words)[1].train))


def test_a_run_that_may_have_held_out_any_row_says_what_to_do(earlier_run, words):
    earlier_run(BY_COUNT, range(90))
    with pytest.raises(UsageError, match=r"Finish.*release"):
        begun(*words)


def test_a_resume_that_ends_unsaved_is_repeated_with_the_same_rows(earlier_run, words):
    earlier_run(BY_COUNT, range(30), evaluated=ROWS)
    run, data = begun(*words)
    run.folder.write_settings(run.settings, data.row_counts(), run.job.user_settings)
    assert list(begun(*words)[1].train) == list(data.train)


@pytest.mark.parametrize(("then", "now"), [(range(30), ()), ((), range(30))])
def test_a_run_that_had_finished_its_epoch_still_has(earlier_run, words, then, now):
    valid = [number for number in range(ROWS) if number not in then]
    earlier_run(BY_HASH, then, now, rows_trained=len(valid) - len(held_out_then(valid, BY_HASH)))
    assert begun(*words, "epochs=1")[1].steps == 2


def test_a_changed_file_is_still_refused(earlier_run, words, tmp_path):
    earlier_run(BY_HASH, range(30))
    write_lines(tmp_path / "rows.jsonl", [question(number) for number in range(30, ROWS)])
    with pytest.raises(UsageError, match=r"data\.train does not give.*before"):
        begun(*words)


@pytest.mark.parametrize("is_carried_over", [False, True])
def test_a_run_that_this_release_saved_is_refused_if_other_rows_are_valid(
    earlier_run, words, tmp_path, is_carried_over
):
    if is_carried_over:
        earlier_run(BY_HASH, range(30))
    else:
        write_lines(tmp_path / "rows.jsonl", [question(number) for number in range(ROWS)])
    run, _ = begun(*words)
    saved(run, 1)
    longest = max(len(run.job.chat("policy").encode_prompt(said(f"question {number}"))) for number in range(ROWS))
    with pytest.raises(UsageError, match=r"data\.train does not give.*before"):
        begun(*words, f"models.policy.max_model_len={longest + 7}")


def test_a_fork_is_not_evaluated_on_rows_that_the_run_trained_on(earlier_run, words, tmp_path):
    trained, held = earlier_run(BY_COUNT, (), held_out_then(range(ROWS), BY_COUNT)[:10], evaluated=ROWS)
    _, data = begun(*words[:-1], f"start_from={tmp_path}/run", f"output={tmp_path}/fork", "steps=9")
    assert data.eval and set(numbers(data.eval)) <= held - trained


def test_a_named_set_keeps_its_rows_apart_as_they_become_valid_or_cease_to_be(words, tmp_path):
    write_lines(tmp_path / "rows.jsonl", map(question, range(6)))
    held = write_lines(tmp_path / "held.jsonl", [question(0), question(1, is_valid=False), question(2), question(9)])
    words = *(word for word in words if "eval_fraction" not in word), f"data.eval={held}"
    as_stored_then(begun(*words)[0], {"data.train": range(6), "data.eval": [0, 1]}, [2, 3, 4, 5], None)
    _, data = begun(*words)
    assert (numbers(data.train), numbers(data.eval)) == ([3, 4, 5], [9])


def test_a_retired_row_stays_so_though_its_messages_keep_more_fields(words, tmp_path):
    rows = [{"prompt": [said(f"question {n}")[0] | {"name": "Al"}], "answer": str(n)} for n in range(4)]
    write_lines(tmp_path / "rows.jsonl", rows)
    words = *(word for word in words if "eval_fraction" not in word), "retire.reward=1", "eval.every=0"
    retired = [row_hash({"prompt": said("question 2"), "answer": "2"})]
    as_stored_then(begun(*words)[0], {"data.train": range(4)}, range(4), None, retired=retired)
    run, data = begun(*words)
    assert numbers(filter(RetiredRows(run.job, run.state.retired).is_retired, data.train)) == [2]


def test_a_fork_with_another_seed_shuffles_only_the_rest_of_the_warm_up(words, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [question(number) | {"completion": "Yes."} for number in range(20)])
    words = *words[:-1], "warmup.epochs=1", "warmup.rows=2"
    parent, data = begun(*words, f"output={tmp_path}/run")
    saved(parent, 0)
    parent.checkpoints.clear_after(None)
    parent.advance_state(stage="warmup", step=3)
    parent.checkpoints.commit(parent.new_checkpoint())
    fork, _ = begun(f"start_from={tmp_path}/run", f"output={tmp_path}/fork", "seed=1")

    def shown(run):
        batches = build_warmup_batches(run.job, data.train, run.state.earlier_seeds)
        return [example.ids.tobytes() for batch in batches for example in batch["policy"]]

    before, after = shown(parent), shown(fork)
    assert before[:6] == after[:6]
    assert before != after
    assert Counter(before) == Counter(after)

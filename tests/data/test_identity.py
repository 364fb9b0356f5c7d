"""Rows that ask the same are the same row, to the split and to the overlap check."""

import re
import unicodedata

import pytest

from raylrl.data.identity import identity_as_hex, identity_of
from raylrl.errors import UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_source, read_sources
from raylrl.tasks.prompts.task import Prompts
from tests.support.local import PLAIN_TASK, job_of, said, write_lines
from tests.support.runs import tiny

REWARD = "reward=examples/rewards.py:brief"
GAMES = """
class First:
    def reset(self, seed): ...

class Second(First): ...
"""
OWN_TASK = """
from raylrl import Task

class Mine(Task):
    async def rollout(self, row, ctx): ...
"""
BY_TOPIC = """
    def conversation_id(self, row):
        return row["topic"]
"""
ONE_PROMPT = """
    def first_prompts(self, row):
        return {"policy": [{"role": "user", "content": "Guess my word."}]}
"""
SPELLINGS = {
    "text": lambda text: {"prompt": text},
    "messages": lambda text: {"prompt": said(text), "id": text[::-1]},
    "padded parts": lambda text: {"prompt": [{"role": "user", "content": [{"type": "text", "text": f" {text}\n"}]}]},
    "sharegpt": lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "1"}]},
    "in a session": lambda text: {"prompt": text, "session_id": text.upper()},
}


@pytest.fixture
def data_of(llama, tmp_path):
    """Each keyword is a source, such as train_a for data.train.a."""

    def run(*words, task="prompts", **sources):
        files = [f"data.{key.replace('_', '.')}={write_lines(tmp_path / key, rows)}" for key, rows in sources.items()]
        job = job_of(*tiny(llama), *files, *([REWARD] if task == "prompts" else []), *words, task=task)
        return build_dataset(job, *read_sources(job))

    return run


def questions(numbers, spelling="text"):
    return [SPELLINGS[spelling](f"question {number}") | {"answer": "1"} for number in numbers]


def asked(items):
    return {int(re.search(r"question (\d+)", str(item.row))[1]) for item in items}


def test_only_roles_texts_and_calls_make_an_identity():
    def dialogue(arguments, **further):
        call = {"id": str(further), "function": {"name": "add", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]} | further
        return [*said("Café?"), calling, {"role": "tool", "content": "3"}]

    plain = identity_of(dialogue({"a": 1, "b": 2}))
    assert plain == identity_of(dialogue({"b": 2.0, "c": None, "a": 1}, reasoning_content="So.", weight=0))
    assert plain != identity_of(dialogue({"a": 1, "b": 3}))
    assert identity_of("Café?") == identity_of(said(unicodedata.normalize("NFD", "Café?"), "Yes."))
    instructed = [{"role": "system", "content": "Be brief."}, *said("a")]
    assert identity_of(instructed) != identity_of("a") == identity_of(instructed, system_prompt="Be brief.")
    # Exports store an identity. This one is `b2sum -l 64` of [["user", "a"]].
    assert identity_as_hex(identity_of("a")) == "aa07fd0379bd763a"


@pytest.mark.parametrize("spelling", list(SPELLINGS)[1:])
def test_no_question_of_a_mixture_is_on_both_sides(data_of, spelling):
    data = data_of(train_a=questions(range(200)), train_b=questions(range(200), spelling))
    assert len(asked(data.eval)) > 10
    assert asked(data.train) == set(range(200)) - asked(data.eval)


def test_sft_and_rl_hold_out_the_same_questions_whatever_their_system_messages_and_later_turns(data_of):
    system = {"role": "system", "content": "Be brief."}
    shown = [{"messages": [system, *said(f"question {number}", "1", "Sure?", "Yes.")]} for number in range(200)]
    sft = data_of("algo=sft", train=shown)
    rl = data_of("system_prompt=Think.", train=questions(range(200)))
    assert asked(sft.eval) == asked(rl.eval) and len(rl.eval) > 10


def test_a_question_is_the_same_row_under_another_task(data_of):
    problems = [{"question": f"question {number}", "answer": "1"} for number in (1, 2)]
    data = data_of("data.eval.b.task=gsm8k", train=questions(range(4)), eval_b=problems)
    assert asked(data.train) == {0, 3}


@pytest.mark.parametrize("task", ["gsm8k", "code"])
def test_a_built_in_task_holds_out_the_questions_that_prompts_does_and_keeps_sessions_together(data_of, task):
    rows = [{"question": f"question {number}", "answer": "1", "tests": ["assert f()"]} for number in range(100)]
    words = "data.eval_fraction=0.2", "eval.max_rows=null"
    held_by_task = asked(data_of(*words, task=task, train=rows).eval)
    assert held_by_task == asked(data_of(*words, train=questions(range(100))).eval)
    data = data_of(*words, task=task, train=[row | {"session_id": place // 2} for place, row in enumerate(rows)])
    assert not {item.row["session_id"] for item in data.eval} & {item.row["session_id"] for item in data.train}


def test_rows_that_open_alike_are_still_split(data_of):
    worked_example = "What is 1 + 1?", "2"
    data = data_of(train=[{"prompt": said(*worked_example, f"question {number}")} for number in range(200)])
    assert 10 < len(data.eval) < 30 and len(data.train) + len(data.eval) == 200


@pytest.mark.parametrize("other_name", ["First", "Second"])
def test_a_seed_is_the_same_row_only_in_the_same_environment(data_of, tmp_path, other_name):
    games = tmp_path / "games.py"
    games.write_text(GAMES)
    train = [{"id": f"a{seed}", "index": seed, "seed": seed} for seed in range(4)]
    held = [{"id": "b", "index": 0, "seed": 3}]
    words = f"environment={games}:First", f"data.eval.b.environment={games}:{other_name}"
    data = data_of(*words, task="environment", train=train, eval_b=held)
    assert [item.row["seed"] for item in data.train] == ([0, 1, 2] if other_name == "First" else [0, 1, 2, 3])


@pytest.mark.parametrize("column", ["session_id", "topic"])
def test_a_named_conversation_stays_together_and_its_questions_are_trained_on_nowhere(data_of, tmp_path, column):
    task = tmp_path / "mine.py"
    task.write_text(OWN_TASK + (BY_TOPIC if column == "topic" else ""))
    rows = [{"messages": f"question {number % 200}", column: f"t{number // 3}"} for number in range(300)]
    data = data_of(task=task, train=rows)
    held = {item.row[column] for item in data.eval}
    assert len(data.eval) == 3 * len(held) > 9
    assert not held & {item.row[column] for item in data.train}
    assert asked(data.train) == set(range(200)) - asked(data.eval)


def test_rows_that_their_prompts_do_not_tell_apart_are_still_split(data_of, tmp_path):
    task = tmp_path / "mine.py"
    task.write_text(OWN_TASK + ONE_PROMPT)
    hidden_words = data_of(task=task, train=[{"word": f"w{number}"} for number in range(200)])
    sessions = data_of(train=[{"prompt": f"level {number % 2}", "session_id": number} for number in range(200)])
    for data in (hidden_words, sessions):
        assert 10 < len(data.eval) < 30 and len(data.train) + len(data.eval) == 200


def test_every_seed_evaluates_the_same_rows_in_any_order(data_of):
    first = data_of("eval.max_rows=16", "seed=0", train=questions([-1]), eval=questions(range(100)))
    second = data_of("eval.max_rows=16", "seed=1", train=questions([-1]), eval=questions(range(99, -1, -1), "messages"))
    assert asked(first.eval) == asked(second.eval) and len(first.eval) == 16


def test_a_run_that_does_not_evaluate_still_leaves_out_what_its_user_set_aside(data_of):
    named = data_of("eval.every=0", train=questions(range(4)), eval=questions([2]))
    assert (asked(named.train), named.eval) == ({0, 1, 3}, [])
    rows = questions(range(100))
    by_share = data_of("eval.every=0", "data.eval_fraction=0.1", train=rows)
    assert asked(by_share.train) == asked(data_of(train=rows).train)
    assert not by_share.eval
    assert len(data_of("eval.every=0", train=rows).train) == 100


def test_a_source_that_is_all_held_out_by_another_is_refused(data_of):
    rows = questions(range(100))
    with pytest.raises(UsageError, match=r"train_b.*among.*held-out"):
        data_of(train_a=rows, train_b=questions([min(asked(data_of(train=rows).eval))]))


def test_a_set_with_a_sources_very_name_spares_only_that_source(data_of, tmp_path):
    data = data_of(f"data.eval.a={tmp_path}/train_a", train_a=questions([1, 2]), train_b=questions([2, 3]))
    assert [asked(part) for part in data.train.items_by_source.values()] == [{1, 2}, {3}]


def test_the_work_of_splitting_grows_with_the_rows_and_not_with_sources_times_sets(data_of, monkeypatch):
    def calls(count):
        seen.clear()
        sources = {}
        for kind, start in (("train", 0), ("eval", 999)):
            for number in range(count):
                first = start + 2 * number
                sources[f"{kind}_s{number}"] = questions([first, first + 1])
        data_of(**sources)
        return len(seen)

    seen, first_prompts = [], Prompts.first_prompts

    def noted_first_prompts(task, row):
        seen.append(row)
        return first_prompts(task, row)

    monkeypatch.setattr(Prompts, "first_prompts", noted_first_prompts)
    assert calls(12) <= 4 * calls(3)


def test_a_rows_identity_does_not_depend_on_its_files_format(tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text('id,messages\n7,"line one\r\nline two"\n', newline="")
    lines = write_lines(tmp_path / "rows.jsonl", [{"messages": said("line one\nline two")}])
    sources = [
        read_source(job_of(f"data.train={file}", task=PLAIN_TASK), "data.train", length_check=None)
        for file in (table, lines)
    ]
    assert sources[0].items[0].identity == sources[1].items[0].identity


def is_about_a_tenth_held_out(data, rows):
    return len(data.train) + len(data.eval) == len(rows) and 0.03 < len(data.eval) / len(rows) < 0.2


def test_a_question_with_many_answers_is_held_out_whole_and_no_other_row_is_lost(data_of):
    rows = [
        {"session_id": row, "prompt": f"question {row % 100}", "completion": f"answer {row}"} for row in range(2000)
    ]
    data = data_of("eval.max_rows=null", train=rows)
    assert is_about_a_tenth_held_out(data, rows)
    assert asked(data.train).isdisjoint(asked(data.eval))


def test_a_greeting_that_opens_many_sessions_is_still_trained_on(data_of):
    rows = [{"session_id": row, "prompt": text} for row in range(300) for text in (f"Hi {row % 10}", f"question {row}")]
    assert is_about_a_tenth_held_out(data_of("eval.max_rows=null", train=rows), rows)


@pytest.mark.parametrize(
    "rows",
    [
        [*({"prompt": "Fix it.", "repo": str(row)} for row in range(400)), {"prompt": "Other."}],
        [{"prompt": f"Fix {row % 2}.", "repo": str(row)} for row in range(400)],
        [{"prompt": said(f"Write {row % 5}.", f"Once {row}")} for row in range(400)],
    ],
)
def test_few_prompts_do_not_put_most_rows_on_one_side(data_of, rows):
    assert is_about_a_tenth_held_out(data_of("eval.max_rows=null", train=rows), rows)


def test_each_of_an_environments_few_levels_is_trained_on(data_of, tmp_path):
    (tmp_path / "game.py").write_text("class Game:\n    def reset(self, level, seed=None): ...\n")
    rows = [{"id": row, "level": row % 5} for row in range(400)]
    data = data_of(f"environment={tmp_path}/game.py:Game", "eval.max_rows=null", task="environment", train=rows)
    assert is_about_a_tenth_held_out(data, rows)
    assert {item.row["level"] for item in data.train} == set(range(5))


def test_rows_that_only_their_columns_tell_apart_are_found_in_a_small_evaluation_set(data_of):
    rows = [{"prompt": "Fix it.", "repo": str(row)} for row in range(100)]
    assert [item.row for item in data_of(train=rows, eval=rows[:8]).train] == rows[8:]

"""`score` and `compare` find a reply's own row, and `score` gives a reply the tokens that it had."""

import asyncio
import json
import re

import pytest

import raylrl as library
from raylrl.rows.sources import read_source
from raylrl.store.folder import RunFolder
from tests.support.local import job_of, local_worker, read_lines, said, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import tiny

REWARDS = """
def number(answer, **columns):
    return list(map(float, answer))

def tokens(completion_ids, **columns):
    return [sum(ids) for ids in completion_ids]

def length(completion_ids, **columns):
    return [len(ids) for ids in completion_ids]
"""
ROWS = [{"prompt": f"question {number}", "answer": number} for number in range(3)]
NEWER_KEYS = ("identity", "token_ids", "added_ids")


@pytest.fixture
def stored_run(llama, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    async def store(reward, *words, rows=ROWS, name="run", kind="", without=(), task="prompts"):
        """`without` are the keys that an earlier release did not store."""
        data = f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}", f"reward={tmp_path}/rewards.py:{reward}"
        job = job_of(*data, *tiny(llama), "batch.group_size=2", *words, task=task)
        folder = RunFolder(tmp_path / name)
        items = read_source(job, "data.train", length_check=None).items
        worker = local_worker(job)
        folder.write_settings(job.settings, {}, job.user_settings)
        folder.add_samples(1, [await worker.rollout(item, f"1-{place}") for place, item in enumerate(items)], kind)
        for file in folder.path.rglob("step-*.jsonl"):
            write_lines(file, [{key: line[key] for key in line.keys() - without} for line in read_lines(file)])
        return folder.path

    return lambda *words, **options: asyncio.run(store(*words, **options))


@pytest.mark.parametrize("without", [(), NEWER_KEYS, (*NEWER_KEYS, "row_hash")])
def test_a_reply_is_scored_against_its_own_row_wherever_that_now_stands(stored_run, raylrl, tmp_path, without):
    run = stored_run("number", without=without)
    corrected = {"prompt": said("question 1"), "answer": 7}
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "a new one", "answer": 50}, ROWS[0], corrected])
    result = raylrl("score", f"replies={run}")
    assert result.out.startswith("2 of 4 rewards changed")
    assert result.out.count("  1 -> 7  ") == 2
    assert re.search(r"\b1 episode.* left out", result.err)


def test_rows_that_ask_the_same_keep_their_own_answers(stored_run, raylrl, tmp_path):
    rows = [{"prompt": "Pick one.", "answer": number} for number in range(3)]
    run = stored_run("number", rows=rows)
    write_lines(tmp_path / "rows.jsonl", rows[::-1])
    assert raylrl("score", f"replies={run}").out.startswith("0 of 6 rewards changed")


@pytest.mark.parametrize(("reward", "without"), [("tokens", ()), ("length", NEWER_KEYS)])
def test_a_reward_that_reads_tokens_does_not_change(stored_run, raylrl, reward, without):
    assert raylrl("score", f"replies={stored_run(reward, without=without)}").out.startswith("0 of 6 rewards changed")


def test_a_trajectory_keeps_the_tokens_between_its_turns(stored_run, raylrl):
    game = "environment=examples/guessing.py:Guessing", "max_turns=3"
    run = stored_run("tokens", *game, rows=[{"seed": seed} for seed in range(3)], task="environment")
    assert any(line["earlier"] for line in library.load_run(run).samples)
    assert raylrl("score", f"replies={run}").out.startswith("0 of 6 rewards changed")


@pytest.mark.parametrize("without", [(), NEWER_KEYS])
def test_compare_pairs_rows_that_ask_the_same(stored_run, without):
    first = stored_run("number", name="a", kind="eval", without=without)
    respelled = [{"prompt": said(row["prompt"]), "answer": row["answer"] + 1, "id": "x"} for row in reversed(ROWS)]
    second = stored_run("number", rows=respelled, name="b", kind="eval")
    assert sorted((row["a"], row["b"]) for row in library.compare(first, second).rows) == [(0, 1), (1, 2), (2, 3)]


def test_compare_pairs_no_rows_of_the_first_release_by_their_place_alone(stored_run):
    first = stored_run("number", name="a", kind="eval", without=(*NEWER_KEYS, "row_hash"))
    second = stored_run("number", rows=[ROWS[0], ROWS[2], ROWS[1]], name="b", kind="eval")
    assert sorted((row["a"], row["b"]) for row in library.compare(first, second).rows) == [(0, 0), (1, 1), (2, 2)]


def test_a_files_line_is_scored_by_its_own_source(raylrl, llama, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    words = "task=prompts", *tiny(llama), "reward=examples/rewards.py:correct", "data.train.a=a", "data.train.b=b"
    words += (f"data.train.b.reward={tmp_path}/rewards.py:number",)
    line = {"prompt": "Which?", "answer": "5", "replies": {"policy": ["5"]}}
    named = write_lines(tmp_path / "named", [line | {"source": "a"}, line | {"source": "b"}])
    scored = read_lines(raylrl("score", *words, f"replies={named}").out)
    assert [line["rewards"]["policy"] for line in scored] == [[1], [5]]
    unnamed = write_lines(tmp_path / "bare", [line])
    assert lines_naming(raylrl("score", *words, f"replies={unnamed}").err, "needs a source", "a, b")


def test_a_files_reply_begins_in_the_reasoning_if_the_template_opens_that(raylrl, llama, tmp_path):
    template = tmp_path / "thinks.jinja"
    template.write_text("{{ messages[-1].content }}\n<think>\n")
    replies = {"policy": ["Perhaps \\boxed{12}. Wait", "So.</think>\\boxed{12}"]}
    lines = write_lines(tmp_path / "lines", [{"question": "6 + 6?", "answer": "12", "replies": replies}])
    result = raylrl("score", "task=gsm8k", *tiny(llama), f"models.policy.chat_template={template}", f"replies={lines}")
    assert json.loads(result.out)["rewards"]["policy"] == [0, 1]

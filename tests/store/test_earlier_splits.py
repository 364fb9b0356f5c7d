"""Runs from before rows had an identity keep their held-out rows, and their exports see none that they trained on."""

import json
import shutil
from pathlib import Path

import pytest

from raylrl.commands.evaluate import rows_for
from raylrl.errors import UsageError
from raylrl.records import digest
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_source, read_sources
from tests.support.earlier_rows import REWARD, written
from tests.support.local import PLAIN_TASK, job_of, read_lines, said, write_lines
from tests.support.runs import tiny

# The places of the rows that the release at 8f72778 held out, and its digest of the source. Never write them anew.
AS_RELEASED = {
    "text": ([2, 4, 9, 17, 19, 28, 35], "1dbf494395cd76561ad4f7274476a33a-40"),
    "calls.parquet": ([8, 14, 20, 23, 28, 33, 38], "e9caecb8f0976aaf63825f65abf2d795-40"),
    "sharegpt": ([7, 18], "53a384b86d69c5794eebe8f0bc866311-40"),
    "pairs": ([10, 17, 23, 26, 30, 31, 32, 35, 39], "cb12cf3f35b1ecc063d8aab848bc0807-40"),
    "both": ([1, 3, 4, 8, 9, 10, 11, 16, 18, 27, 39], "e0834d8a33c49c06bdd79143f59d08bf-40"),
    "own.parquet": ([8, 14, 20, 23, 28, 33, 38], "e5d9a1599d89bd8da25be527398d8c25-40"),
    "seeds": ([7, 10, 11, 19], "2b8a9bd2321f639a3f8b24c5db8d6d9d-40"),
    "sums": ([2, 3, 7, 11, 12, 15, 16, 26, 33, 35], "24ffc9546d78a71dfd111398fff95c75-40"),
    "programs": ([10, 17, 23, 26, 30, 31, 32, 35, 39], "6ac953ed877f53054f438da83db96bcd-40"),
    "consultations": ([8], "a64381c39d8674176d708914fadde24e-40"),
    "chats": ([0, 4, 9, 12, 13, 14, 18, 22, 31, 36, 38, 39], "94d73e6f3b6a1878733ad67d6c3b3add-40"),
}
RECORDED = {"fraction": 0.15, "seed": None}


def places(items, source):
    return [list(source.items).index(item) for item in items]


def export_with(llama, folder, **record):
    shutil.copytree(llama, folder)
    (folder / "raylrl.json").write_text(json.dumps({"format": 1, **record}))
    return folder


def evaluated(model, *words, task="prompts"):
    job = job_of(*tiny(model), *words, task=task, command="eval")
    return rows_for(job, read_sources(job))


@pytest.mark.parametrize("case", AS_RELEASED)
def test_a_run_resumes_again_and_again_with_the_rows_that_it_held_out(tmp_path, case):
    task, words = written(tmp_path, case)
    held, source_digest = AS_RELEASED[case]
    job = job_of(*words, task=task)
    layout = digest([place not in held for place in range(40)])
    source = read_source(job, "data.train", length_check=None)
    assert source.rows_digest == source_digest
    recorded = RECORDED
    for _ in range(2):
        data = build_dataset(job, source, layout_digest=layout, recorded=recorded)
        assert (places(data.eval, source), data.layout_digest) == (held, layout)
        recorded = json.loads(json.dumps(data.split))


def test_a_run_resumes_with_the_rows_that_its_seed_drew(tmp_path):
    task, words = written(tmp_path, "text")
    job = job_of(*words, "seed=3", "eval.max_rows=3", task=task)
    held = AS_RELEASED["text"][0]
    source = read_source(job, "data.train", length_check=None)
    layout = digest([place not in held for place in range(40)])
    drawn = [held[place] for place in (1, 4, 5)]  # As random.Random(3).sample(range(7), 3) gives.
    assert places(build_dataset(job, source, layout_digest=layout, recorded=RECORDED).eval, source) == drawn


def test_a_run_resumes_with_the_overlap_that_its_release_missed(llama, tmp_path):
    train = write_lines(tmp_path / "train", [{"prompt": text} for text in ("a", "b ", "c")])
    held = write_lines(tmp_path / "held", [{"prompt": "a"}, {"prompt": "b"}])
    job = job_of(REWARD, *tiny(llama), f"data.train={train}", f"data.eval={held}", task="prompts")
    assert len(build_dataset(job, *read_sources(job), layout_digest=digest([False, True, True])).train) == 2
    assert len(build_dataset(job, *read_sources(job)).train) == 1


def test_an_export_is_evaluated_on_its_held_out_rows_less_those_that_another_source_had(llama, tmp_path):
    model = export_with(llama, tmp_path / "export", split=RECORDED)
    _, words = written(tmp_path, "text")
    assert [item.row["prompt"] for item in evaluated(model, *words)] == [
        f"question {n}" for n in AS_RELEASED["text"][0]
    ]
    write_lines(tmp_path / "chats", [{"prompt": said(f"question {number}")} for number in range(40)])
    both = evaluated(model, REWARD, f"data.train=[{tmp_path}/text,{tmp_path}/chats]")
    held_in_both = set(AS_RELEASED["text"][0]) & set(AS_RELEASED["pairs"][0])  # The pairs' prompts are such messages.
    assert [item.id for item in both] == [f"{name}:{n + 1}" for name in ("text", "chats") for n in sorted(held_in_both)]


def test_an_export_whose_run_had_data_eval_needs_data_eval(llama, tmp_path):
    with pytest.raises(UsageError, match="held out no rows"):
        evaluated(export_with(llama, tmp_path / "export", split=None), *written(tmp_path, "text")[1])


def test_an_export_of_the_first_release_finds_its_rule_and_its_rows_in_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))

    def ids(rows):
        return [item.id for item in evaluated("run/final/policy", f"data.train={rows}", "seed=77", task=PLAIN_TASK)]

    assert ids("rows.jsonl") == ["rows.jsonl:4", "rows.jsonl:5"]
    rows = read_lines(Path("rows.jsonl"))
    longer = write_lines(Path("longer.jsonl"), rows + [{"messages": f"new {number}"} for number in range(30)])
    assert not {f"longer.jsonl:{line}" for line in (1, 2, 3, 6)} & set(ids(longer))

"""No row that is evaluated on is trained on."""

import pytest

from raylrl.data.readers import read_records
from raylrl.errors import UsageError
from raylrl.records import digest
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_sources
from tests.support.local import job_of, write_lines
from tests.support.runs import tiny


@pytest.fixture
def split_of(llama, tmp_path):
    def run(train, held_out, **options):
        words = []
        for key, (name, numbers) in {"train": train, "eval": held_out}.items():
            rows = [{"cid": f"{name}_{number}", "messages": f"question {number}"} for number in numbers]
            words.append(f"data.{key}={write_lines(tmp_path / name, rows)}")
        job = job_of(*tiny(llama), *words)
        return [item.id for item in build_dataset(job, *read_sources(job), **options).train]

    return run


def test_a_prompt_that_is_in_both_is_not_trained_on_whatever_its_id(split_of):
    assert split_of(("a", [1, 2, 3]), ("b", [2, 4])) == ["a_1", "a_3"]
    with pytest.raises(UsageError, match=r"none is left.*train"):
        split_of(("a", [1, 2]), ("b", [2, 1]))


def test_a_run_that_began_on_every_row_and_a_source_named_twice_keep_them_all(split_of):
    assert split_of(("a", [1, 2]), ("b", [2]), layout_digest=digest([True, True])) == ["a_1", "a_2"]
    assert split_of(("a", [1, 2]), ("a", [1, 2])) == ["a_1", "a_2"]


def test_a_folder_with_a_test_file_beside_any_other_is_refused(tmp_path):
    for name in ("data.jsonl", "test.jsonl"):
        write_lines(tmp_path / name, [{"messages": "a"}])
    with pytest.raises(UsageError, match=r"several splits.*data\.jsonl.*test\.jsonl"):
        list(read_records(str(tmp_path)))


def test_the_seed_moves_no_row_across_the_split(llama, tmp_path):
    rows = write_lines(tmp_path / "rows", [{"messages": f"question {number}"} for number in range(100)])

    def held_out_ids(seed):
        job = job_of(*tiny(llama), f"data.train={rows}", f"seed={seed}")
        return [item.id for item in build_dataset(job, *read_sources(job)).eval]

    assert held_out_ids(0) == held_out_ids(1)
    assert len(held_out_ids(0)) > 5

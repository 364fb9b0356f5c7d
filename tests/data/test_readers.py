import gzip
import json

import datasets
import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from raylrl.data.readers import read_records
from raylrl.errors import UsageError
from tests.support.local import said

ROWS = [{"id": 1, "messages": said("café\u2028au lait")}, {"id": 2, "messages": said("b", "c")}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def values(source):
    return [record.fault or record.value for record in read_records(str(source))]


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.strip().encode("utf-8-sig"),
        LINES.encode("utf-16"),
        ("\n  \n" + LINES.replace("\n", "\r\n\r\n")).encode(),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode("utf-8-sig"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, content):
    (tmp_path / "rows [1].jsonl").write_bytes(content)
    assert values(tmp_path / "rows [1].jsonl") == ROWS


def test_parquet_is_known_by_its_content_and_a_folder_is_read_in_order(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.json")
    (tmp_path / "b.jsonl").write_text('{"id": 3}')
    (tmp_path / "README.md").write_text("# Rows")
    assert values(tmp_path) == [*ROWS, {"id": 3}]


def test_a_broken_line_is_located_and_the_rest_are_read(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": 1}\n\n{"a": \n{"a": 3}\n')
    _, broken, last = read_records(str(tmp_path / "rows.jsonl"))
    assert broken.place.endswith("rows.jsonl, line 3")
    assert "not valid JSON" in broken.fault
    assert last.value == {"a": 3}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.json", b'[\n{"a": 1},\n{"a" 2}\n]', "rows.json, line 3: not valid JSON"),
        ("rows.json", b"[" * 100_000, "not readable.*JSON"),
        ("rows.parquet", b"PAR1 cut short", "damaged Parquet"),
        ("rows.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read"),
    ],
    ids=range(4),
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        values(tmp_path / name)


@pytest.mark.parametrize("source", ["absent.jsonl", "data/absent.jsonl", "/absent/rows", "absent"])
def test_a_missing_file_is_not_taken_for_a_hub_data_set(source):
    with pytest.raises(UsageError, match=f"{source}: no such file"):
        values(source)


def test_a_hub_file_is_read_through_the_hubs_cache(tmp_path, monkeypatch):
    repo = tmp_path / "datasets--someone--logs"
    for path, text in {"refs/main": "a" * 40, f"snapshots/{'a' * 40}/train.jsonl": LINES}.items():
        (repo / path).parent.mkdir(parents=True)
        (repo / path).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert values("hf://datasets/someone/logs/train.jsonl") == ROWS
    with pytest.raises(UsageError, match=r"Cannot fetch test\.jsonl.*someone/logs"):
        values("hf://datasets/someone/logs/test.jsonl")


def test_a_hub_data_set_is_loaded_by_split(tmp_path, monkeypatch):
    (tmp_path / "someone/logs").mkdir(parents=True)
    (tmp_path / "someone/logs/test.jsonl").write_text(LINES)
    load = datasets.load_dataset  # A folder stands in for the hub's copy of the repository.
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda repo, split, revision: load(str(tmp_path / repo), split=split, cache_dir=tmp_path),
    )
    assert values("someone/logs:test[1:]") == ROWS[1:]
    with pytest.raises(UsageError, match='Unknown split "train"'):
        values("someone/logs")

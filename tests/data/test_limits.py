import json
import tracemalloc

import pytest

from raylrl import read_rows
from raylrl.data import checks, delimited, json_rows
from raylrl.errors import UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_source
from tests.support.local import job_of, write_lines


@pytest.mark.parametrize("layout", ['{"id": "%s"}\n', '[\n{"id": "%s"}]', "id\n%s\n", 'id\n"%s"\n'])
def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch, layout):
    for module in (checks, delimited, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 64)
    file = tmp_path / "rows"
    file.write_text(layout % ("x" * 900))
    assert read_rows(str(file)) == [{"id": "x" * 900}]
    file.write_text(layout % ("x" * 1100))
    with pytest.raises(UsageError, match=r"line \d: .*row has over"):
        read_rows(str(file))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_a_row_that_is_nested_too_deep_is_refused(tmp_path, depth):
    file = tmp_path / "rows"
    file.write_text(f'{{"a": {"[" * 99}{"]" * 99}}}\n{{"a": {"[" * depth}{"]" * depth}}}\n')
    with pytest.raises(UsageError, match=r"line 2: .*nested over 100 deep"):
        read_rows(str(file))


@pytest.mark.parametrize("as_array", [False, True])
def test_the_rows_are_not_held_in_memory(tmp_path, as_array):
    # The peak also counts what the process allocates only once, such as a lazy import. Rows that were held would show
    # in both of two readings, so the lower one counts. The files differ, so that no cache serves the second.
    peaks = []
    for letter in "xy":
        rows = [{"question": f"{n} {letter * 20_000}", "answer": n} for n in range(2000)]
        file = write_lines(tmp_path / letter, rows)
        job = job_of(f"data.train={file}", task="gsm8k")
        if as_array:
            file.write_text(json.dumps(rows))
        tracemalloc.start()
        try:
            data = build_dataset(job, read_source(job, "data.train", length_check=None))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert data.train[-1].row in rows
        assert len(data.train) > 1000
    assert min(peaks) < file.stat().st_size / 4

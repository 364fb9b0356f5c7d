import resource

import pytest

from raylrl.errors import StorageError
from raylrl.records import Episode, Reply
from raylrl.store.folder import RunFolder
from tests.support.local import read_lines


def test_bytes_in_a_replys_info_are_kept_as_files_inside_the_run_folder(tmp_path):
    info = {"chart.png": b"picture", "../../odd./name": b"other", "status": "ok"}
    RunFolder(tmp_path).add_samples(1, [Episode("1", "row", {}, [Reply("coder", "", "stop", info=info)])])
    picture, other, status = read_lines(tmp_path / "samples/step-000001.jsonl")[0]["info"].values()
    assert picture.endswith(".png")
    assert (tmp_path / picture).read_bytes() == b"picture"
    assert status == "ok"
    assert (tmp_path / other).parent == tmp_path / "samples/files"
    assert (tmp_path / other).read_bytes() == b"other"


def test_what_a_full_disk_refuses_is_written_later_whole_and_in_order(tmp_path):
    folder = RunFolder(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
    try:
        for step in range(4):
            folder.add_metrics({"step": step})
        with pytest.raises(StorageError, match="File too large"):
            folder.write_backlog()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 0}, {"step": 1}]
    folder.write_backlog()
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": step} for step in range(4)]

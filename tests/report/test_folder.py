from raylrl.records import Episode, Reply
from raylrl.report.folder import RunFolder
from tests.support.local import read_lines


def test_bytes_in_a_replys_info_are_kept_as_files_inside_the_run_folder(tmp_path):
    info = {"chart.png": b"picture", "../../odd./name": b"other", "status": "ok"}
    RunFolder(tmp_path).add_samples(1, [Episode("1", "row", {}, [Reply("coder", "", "stop", info=info)])])
    picture, other, status = read_lines(tmp_path / "samples/step-000001.jsonl")[0]["info"].values()
    assert picture.endswith(".png") and (tmp_path / picture).read_bytes() == b"picture" and status == "ok"
    assert (tmp_path / other).parent == tmp_path / "samples/files" and (tmp_path / other).read_bytes() == b"other"

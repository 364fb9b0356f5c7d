import json
import socket
import struct
import time

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from raylrl.config.supervision import WandbSettings
from raylrl.report.tracker import GRACE_S, sending_to_wandb
from tests.support.messages import lines_naming
from tests.support.page import add_step, episode_of, new_run

LOG_HEADER = 7
BLOCK = 32768
CHUNK_HEADER = 7
ENDS_A_RECORD = (1, 4)


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def records_in(file):
    """A LevelDB log of protocol buffers."""
    content = file.read_bytes()
    chunk_start = LOG_HEADER
    record = b""
    while chunk_start < len(content):
        left_in_block = -chunk_start % BLOCK
        if 0 < left_in_block < CHUNK_HEADER:  # The end of a block is padding if no header fits there.
            chunk_start += left_in_block
            continue
        _checksum, length, kind = struct.unpack_from("<IHB", content, chunk_start)
        data_start = chunk_start + CHUNK_HEADER
        record += content[data_start : data_start + length]
        if kind in ENDS_A_RECORD:
            yield Record.FromString(record)
            record = b""
        chunk_start = data_start + length


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_no_text_leaves_the_machine_unless_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with sending_to_wandb(WandbSettings(project="trial"), tmp_path / "run", "first"):
        add_step(new_run(tmp_path / "run"), 1, [episode_of("1-0", "q", ["my diagnosis"], [1])])
    sent = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/**/*") if path.is_file())
    assert b"policy/reward" in sent and b"my diagnosis" not in sent


def test_an_offline_run_holds_the_metrics_settings_and_tables_once_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = WandbSettings(project="trial", tags="a,b", samples_every=25)
    secret = {"judge": {"extra_body": {"api_key": "hunter2"}}}
    with sending_to_wandb(settings, tmp_path / "run", "first"):
        folder = new_run(tmp_path / "run", seed=7, models=secret)
        folder.add_metrics({"warmup_step": 1, "policy/loss": 3})
        add_step(folder, 1, [episode_of("1-0", "q", ["yes", "no"], [1, None])])
    with sending_to_wandb(settings, tmp_path / "run", "first"):
        add_step(folder, 2, [episode_of("2-0", "q", ["later"], [2])])
        folder.add_samples(2, [episode_of("eval-0", "held", ["out"], [5])], "eval")
        folder.add_metrics({"step": 2, "eval/reward": 5})

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in records_in(file)]
    run_records = [record.run for record in records if record.HasField("run")]
    runs = {(run.run_id, run.project, run.display_name, *run.tags) for run in run_records}
    assert [run[1:] for run in runs] == [("trial", "first", "a", "b")]
    assert any(values_of(record.config.update).get("seed") == 7 for record in records)
    assert not any(b"hunter2" in file.read_bytes() for file in files)
    warmup, first, second, evaluation = (
        values_of(record.history.item) for record in records if record.HasField("history")
    )
    assert (warmup["warmup_step"], warmup["warmup/policy/loss"]) == (1, 3)
    assert [(line["step"], line["policy/reward"]) for line in (first, second)] == [(1, 1), (2, 2)]
    assert (evaluation["step"], evaluation["eval/reward"]) == (2, 5)
    tables = [
        files[0].parent / "files" / first["samples.path"],
        files[1].parent / "files" / evaluation["eval/samples.path"],
    ]
    rows = []
    for path in tables:
        table = json.loads(path.read_text())
        rows += [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["prompt"], row["text"], row["reward"]) for row in rows] == [
        ("user: q", "yes", 1),
        ("user: q", "no", None),
        ("user: held", "out", 5),
    ]


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_no_step_and_leaves_no_process(tmp_path, monkeypatch, capfd):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        server.settimeout(60)
        before = set(psutil.Process().children(recursive=True))
        with sending_to_wandb(WandbSettings(project="trial", finish_s=1), tmp_path / "run", "first"):
            folder = new_run(tmp_path / "run")
            add_step(folder, 1, [episode_of("1-0", "q", ["a"], [1])])
            caller, _ = server.accept()
            add_step(folder, 2, [episode_of("2-0", "q", ["a"], [1])])
            ours = set(psutil.Process().children(recursive=True)) - before
            ended = time.monotonic()
        assert time.monotonic() - ended < GRACE_S
        assert lines_naming(capfd.readouterr().err, "Weights & Biases", "lack")
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(ours, timeout=5)[1])
        caller.close()

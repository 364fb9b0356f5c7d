import json
import socket
import time

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from raylrl.config.supervision import WandbSettings
from raylrl.report.tracker import GRACE_S, tracked
from tests.support.page import add_step, episode_of, new_run

LOG_HEADER, BLOCK, CHUNK_HEADER, ENDS_A_RECORD = 7, 32768, 7, (1, 4)


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def records_in(file):
    """A LevelDB log of protocol buffers."""
    content, at, parts = file.read_bytes(), LOG_HEADER, b""
    while (at := at + (-at % BLOCK) * (-at % BLOCK < CHUNK_HEADER)) < len(content):
        end = at + CHUNK_HEADER + int.from_bytes(content[at + 4 : at + 6], "little")
        parts += content[at + CHUNK_HEADER : end]
        if content[at + 6] in ENDS_A_RECORD:
            yield Record.FromString(parts)
            parts = b""
        at = end


def values_of(items):
    return {it.key or ".".join(it.nested_key): json.loads(it.value_json) for it in items}


def test_no_text_leaves_the_machine_unless_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with tracked(WandbSettings(project="trial"), tmp_path / "run", "first"):
        add_step(new_run(tmp_path / "run"), 1, [episode_of("1-0", "q", ["my diagnosis"], [1])])
    sent = b"".join(it.read_bytes() for it in tmp_path.glob("wandb/**/*") if it.is_file())
    assert b"policy/reward" in sent and b"my diagnosis" not in sent


def test_an_offline_run_holds_the_metrics_settings_and_tables_once_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = WandbSettings(project="trial", tags="a,b", samples_every=25)
    secret = {"judge": {"extra_body": {"api_key": "hunter2"}}}
    with tracked(settings, tmp_path / "run", "first"):
        folder = new_run(tmp_path / "run", seed=7, models=secret)
        folder.add_metrics({"warmup_step": 1, "policy/loss": 3})
        add_step(folder, 1, [episode_of("1-0", "q", ["yes", "no"], [1, None])])
    with tracked(settings, tmp_path / "run", "first"):
        add_step(folder, 2, [episode_of("2-0", "q", ["later"], [2])])
        folder.add_samples(2, [episode_of("eval-0", "held", ["out"], [5])], "eval")
        folder.add_metrics({"step": 2, "eval/reward": 5})

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [it for file in files for it in records_in(file)]
    runs = {(it.run.run_id, it.run.project, it.run.display_name, *it.run.tags) for it in records if it.HasField("run")}
    assert [it[1:] for it in runs] == [("trial", "first", "a", "b")]
    assert any(values_of(it.config.update).get("seed") == 7 for it in records)
    assert not any(b"hunter2" in it.read_bytes() for it in files)
    warmup, first, second, evaluation = (values_of(it.history.item) for it in records if it.HasField("history"))
    assert (warmup["warmup_step"], warmup["warmup/policy/loss"]) == (1, 3)
    assert [(it["step"], it["policy/reward"]) for it in (first, second)] == [(1, 1), (2, 2)]
    assert (evaluation["step"], evaluation["eval/reward"]) == (2, 5)
    tables = [
        files[0].parent / "files" / first["samples.path"],
        files[1].parent / "files" / evaluation["eval/samples.path"],
    ]
    rows = [
        dict(zip(it["columns"], row, strict=True))
        for it in (json.loads(it.read_text()) for it in tables)
        for row in it["data"]
    ]
    assert [(it["prompt"], it["text"], it["reward"]) for it in rows] == [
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
        with tracked(WandbSettings(project="trial", finish_s=1), tmp_path / "run", "first"):
            add_step(folder := new_run(tmp_path / "run"), 1, [episode_of("1-0", "q", ["a"], [1])])
            caller, _ = server.accept()
            add_step(folder, 2, [episode_of("2-0", "q", ["a"], [1])])
            ours, ended = set(psutil.Process().children(recursive=True)) - before, time.monotonic()
        assert time.monotonic() - ended < GRACE_S and "may lack some of this run" in capfd.readouterr().err
        assert all(it.status() == psutil.STATUS_ZOMBIE for it in psutil.wait_procs(ours, timeout=5)[1])
        caller.close()

import json
import os
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import huggingface_hub.constants
import pytest
from peft import LoraConfig, get_peft_model

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.models.files import fetch_base_and_adapter
from raylrl.rows.sources import read_sources
from raylrl.store.folder import RunFolder
from raylrl.training.pinning import pin_dataset_revisions, pin_model_revisions
from tests.support.local import PLAIN_TASK, job_of, write_lines


def test_an_adapter_whose_base_has_moved_says_so_and_its_advice_works(tmp_path):
    model, adapter = tiny_model(), tmp_path / "adapter"
    base = save(model, tmp_path / "base")
    model.name_or_path = str(base)
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(adapter)
    assert fetch_base_and_adapter(ModelSettings(path=str(adapter))) == (base, adapter)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"adapter is an adapter.*/base: no such"):
        fetch_base_and_adapter(ModelSettings(path=str(adapter)))
    assert fetch_base_and_adapter(ModelSettings(path=str(moved), adapter=str(adapter))) == (moved, adapter)


def test_a_resumed_run_keeps_the_hub_commits_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(commit):
        model, rows = (tmp_path / f"{kind}--someone--thing" for kind in ("models", "datasets"))
        for repo in (model, rows):
            for folder in ("refs", f"snapshots/{commit}"):
                (repo / folder).mkdir(parents=True, exist_ok=True)
            (repo / "refs/main").write_text(commit)
        save(tiny_model(), model / "snapshots" / commit)
        write_lines(rows / "snapshots" / commit / "rows.jsonl", [{"messages": commit}])

    def loaded(output):
        words = "models.policy.path=someone/thing", "data.train=hf://datasets/someone/thing/rows.jsonl"
        job = pin_model_revisions(pin_dataset_revisions(job_of(*words, f"output={output}", task=PLAIN_TASK)))
        RunFolder(output).write_settings(job.settings, {})
        (item,) = read_sources(job)[0].items
        return fetch_base_and_adapter(job.settings.models["policy"])[0].name, item.row["messages"][0]["content"]

    publish("a" * 40)
    assert loaded(tmp_path / "run") == ("a" * 40, "a" * 40)
    publish("b" * 40)
    assert loaded(tmp_path / "run") == ("a" * 40, "a" * 40)
    assert loaded(tmp_path / "new") == ("b" * 40, "b" * 40)


def test_a_model_downloads_from_a_mirror_that_names_a_newer_commit_than_it_holds(tmp_path):
    files = {file.name: file.read_bytes() for file in save(tiny_model(), tmp_path / "model").iterdir()}
    held = "a" * 40
    listing = [
        {"type": "file", "path": name, "size": len(content), "oid": sha1(content).hexdigest()}
        for name, content in files.items()
    ]
    answers = {"/api/models/someone/thing/revision/main": json.dumps({"id": "someone/thing", "sha": "b" * 40}).encode()}
    for revision in ("main", held):
        answers[f"/api/models/someone/thing/tree/{revision}"] = json.dumps(listing).encode()
        answers |= {f"/someone/thing/resolve/{revision}/{name}": content for name, content in files.items()}

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = answers.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            for header in [("X-Repo-Commit", held), ("ETag", sha1(body).hexdigest()), ("Content-Length", len(body))]:
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        Thread(target=mirror.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        code = "from raylrl.models.files import fetch_model_folder; fetch_model_folder('someone/thing', {})"
        subprocess.run([sys.executable, "-c", code], env=os.environ | hub | {"HF_HUB_OFFLINE": "0"}, check=True)
        mirror.shutdown()
    (folder,) = tmp_path.glob("cache/*/snapshots/*")
    assert folder.name == held
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files

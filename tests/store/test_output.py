from types import SimpleNamespace

import pytest
import ray

from raylrl.cluster import jobs
from raylrl.cluster.jobs import actor_credentials
from raylrl.cluster.nodes import Node
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.filesystem import join_path
from raylrl.store.output import Output
from tests.support.messages import lines_naming


@pytest.fixture
def in_a_job(tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {"working_dir": "gcs://_ray_pkg_0.zip"}}')


@pytest.mark.usefixtures("in_a_job")
@pytest.mark.parametrize("command", ["run", "eval", "prepare"])
def test_an_output_in_the_jobs_working_directory_is_refused(raylrl, command):
    result = raylrl(command, "task=learn2ask", "profile=cpu", "output=out")
    assert result.status == 2 and "output=out would be lost" in result.err


@pytest.mark.usefixtures("in_a_job")
def test_a_file_that_was_not_uploaded_is_explained(raylrl):
    assert ".gitignore" in raylrl("rows", "task=learn2ask", "data.train=rows.jsonl").err
    assert ".gitignore" in raylrl("rows", "task=./mine.py").err


def test_a_pods_own_disk_is_refused_and_a_volume_is_not(tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="overlay"),
        SimpleNamespace(mountpoint=str(tmp_path / "nfs"), fstype="nfs4"),
    ]
    monkeypatch.setattr(jobs.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start")
    assert Output(Settings(output=str(tmp_path / "nfs/run")), "task").destination
    with pytest.raises(UsageError, match="ends with the pod"):
        Output(Settings(output=str(tmp_path / "run")), "task")


@pytest.mark.parametrize(
    ("url", "message"), [("ftp://host/run", "neither a folder"), ("s3://id:hunter2@b/run", "holds a key")]
)
def test_a_url_that_cannot_serve_is_refused_without_its_key(url, message):
    with pytest.raises(UsageError, match=message) as caught:
        Output(Settings(output=url), "task")
    assert "hunter2" not in str(caught.value)


def test_a_name_goes_before_a_urls_options():
    assert join_path("s3://b/run/?region=x", "final", "policy") == "s3://b/run/final/policy?region=x"
    assert join_path("/runs/what?", "final") == "/runs/what?/final"


def test_storage_keys_travel_only_if_a_bucket_is_used(monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, name.lower())
    assert actor_credentials(Settings()) == {"HF_TOKEN": "hf_token"}
    keys = actor_credentials(Settings(output="s3://b/run"))
    assert "AWS_SECRET_ACCESS_KEY" in keys and "OPENAI_API_KEY" not in keys


def test_a_folder_that_is_not_ours_is_left_as_it_was(raylrl, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("someone else's")
    result = raylrl("run", "task=learn2ask", f"output={tmp_path}")
    assert result.status == 2
    assert lines_naming(result.err, str(tmp_path), "empty folder", "nor a run")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"metrics.jsonl": "someone else's"}


@pytest.mark.usefixtures("cluster")
async def test_a_node_that_has_just_gone_does_not_fail_the_check_of_the_output(tmp_path, monkeypatch):
    gone = Node({"CPU": 1}, id=ray.NodeID.from_random().hex())
    monkeypatch.setattr("raylrl.store.output.live_nodes", lambda: [gone])
    await Output(Settings(output=str(tmp_path / "run")), "task").check_seen_by_all_nodes()
    assert not list(tmp_path.iterdir())

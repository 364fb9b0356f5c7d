"""Bad input exits 2 with its cause. Ray cannot start in these tests, so no weights can have loaded."""

import asyncio
import gc
import json
import os
import socket
import subprocess
import sys

import pytest
import ray

from raylrl.cluster.connection import count_cluster_gpus
from raylrl.commands.rows import LengthCheck
from raylrl.rows.sources import read_source
from raylrl.training.preflight import check_rows_have_task_columns
from tests.support.local import job_of, read_lines, said, write_lines
from tests.support.messages import lines_naming

GOOD = json.dumps({"messages": said("cough"), "decision_truth": "stop"})
BAD_LINES = {
    '{"messages": ': ["not valid JSON"],
    '{"messages": "a", "decision_truth": "halt"}': ['decision_truth is "halt"', '"continue"', '"stop"'],
    '{"decision_truth": "stop"}': ["messages is missing"],
    '"a"': ["an object"],
    '{"messages": "caf\udce9"}': ["UTF-8"],
    json.dumps({"messages": "x" * 5000}): ["prompt", "too long"],
    json.dumps({"session_id": 1, "messages": said("a", "b", "x" * 5000, "c")}): ["prompt", "too long"],
}


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray was started"))


def file_of(tmp_path, *lines):
    (tmp_path / "rows.jsonl").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("command", ["run", "rows", "eval"])
@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_last_row_is_located(raylrl, llama, tmp_path, command, line):
    words = f"data.train={file_of(tmp_path, GOOD, GOOD, line)}", f"models.policy.path={llama}"
    result = raylrl(command, "task=learn2ask", *words, f"output={tmp_path / 'run'}")
    assert (result.status, result.out) == (2, "") and not (tmp_path / "run").exists()
    assert lines_naming(result.err, "rows.jsonl, line 3: ", *BAD_LINES[line])
    assert "data.on_bad_row=skip" in result.err


def test_length_is_measured_after_templating_to_the_token(raylrl, llama, tmp_path):
    words = f"data.train={file_of(tmp_path, GOOD)}", f"models.policy.path={llama}"
    job = job_of(*words)
    messages = job.task.first_prompts(json.loads(GOOD))["policy"]
    prompt = job.chat("policy").tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    needed = len(prompt) + job.settings.models["policy"].sampling.max_tokens
    statuses = [
        raylrl("rows", "task=learn2ask", *words, f"models.policy.max_model_len={length}").status
        for length in (needed, needed - 1)
    ]
    assert statuses == [0, 2]


def test_bad_rows_can_be_skipped_and_are_counted(raylrl, llama, tmp_path):
    file = file_of(tmp_path, GOOD, *list(BAD_LINES)[:-1], GOOD)
    result = raylrl(
        "rows", "task=learn2ask", f"data.train={file}", f"models.policy.path={llama}", "data.on_bad_row=skip"
    )
    assert result.status == 0 and "Skipped 6 of 8 rows" in result.err
    assert read_lines(result.out) == [json.loads(GOOD) | {"info_truth": None}] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "stpes=3"], "Did you mean steps?"),
        (["rnu"], "Did you mean run?"),
        (["run", "data.train=absent.jsonl"], "absent.jsonl: no such file"),
        (["run", "data.eval=absent.jsonl"], "absent.jsonl: no such file"),
        (["run", "models.judge.path=./absent"], "no such model folder"),
        (["run", "models.policy.url=http://127.0.0.1:1"], "policy is trained"),
        (["run", "models.judge.url=http://127.0.0.1:1", "models.judge.api_key_env=ABSENT"], "api_key_env must name"),
        (["run", "models.policy.gpus=1"], "policy engines 1"),
        (["run", "output=."], "already exists"),
        (["score"], "Set replies=FILE"),
    ],
)
def test_a_bad_command_exits_2(raylrl, llama, words, message):
    result = raylrl(*words, "task=learn2ask", f"models.policy.path={llama}")
    assert result.status == 2 and message in result.err


def test_a_users_rows_must_all_have_a_prompt_if_any_has(raylrl, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", [{"messages": "a"}, {"mesages": "b"}])
    result = raylrl("rows", "task=examples/brevity.py", f"data.train={file}")
    assert result.status == 2 and "line 2: messages is missing" in result.err


def test_a_column_that_a_users_task_reads_and_no_row_has_is_named(raylrl, llama, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a"}])
    result = raylrl("run", "task=examples/brevity.py", f"data.train={file}", f"models.policy.path={llama}")
    assert result.status == 2
    assert lines_naming(result.err, 'reads "messages"', "rows.jsonl:1", ": prompt")


def test_the_check_of_columns_leaves_no_warning_about_a_tasks_coroutines(tmp_path, recwarn):
    file = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "1"}])
    job = job_of(f"data.train={file}", task="examples/agent.py")
    check_rows_have_task_columns(job, read_source(job, "data.train", length_check=LengthCheck()))
    asyncio.run(asyncio.sleep(0))
    gc.collect()
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]


def test_a_job_servers_address_is_explained(raylrl, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    result = raylrl("run", "task=learn2ask")
    assert result.status == 2 and "ray job submit" in result.err


@pytest.mark.usefixtures("cluster")
def test_another_commands_private_cluster_is_not_joined(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    assert count_cluster_gpus() == 0


@pytest.mark.parametrize("replies", [None, ["a"], {"policy": []}, {"polcy": ["a"]}, {"policy": [1]}, {"judge": ["a"]}])
def test_bad_replies_to_score_are_located(raylrl, tmp_path, replies):
    file = write_lines(tmp_path / "in.jsonl", [{"messages": "a", "replies": replies}])
    result = raylrl("score", "task=learn2ask", f"replies={file}")
    assert result.status == 2 and "in.jsonl, line 1: " in result.err


def test_prepare_never_overwrites_its_input(raylrl, tmp_path):
    file = file_of(tmp_path, GOOD)
    assert raylrl("prepare", "task=learn2ask", f"data.train={file}", f"output={file}").status == 2
    assert file.read_text() == GOOD


def test_rows_and_the_package_import_neither_ray_nor_torch():
    script = (
        "import sys; from raylrl import Task; from raylrl.commands import cli; cli.main(['rows', 'task=learn2ask']); "
    )
    script += "sys.exit(bool({'ray', 'torch'} & set(sys.modules)))"
    assert len(subprocess.check_output([sys.executable, "-c", script]).splitlines()) > 500


def test_a_completion_that_the_warm_up_could_not_use_is_a_bad_row(raylrl, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": ["b"]}])
    words = "rows", "task=prompts", f"data.train={rows}"
    assert raylrl(*words).status == 0
    assert "rows.jsonl, line 1: message 1" in raylrl(*words, "warmup.steps=1").err


def test_a_dead_clusters_address_is_named_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        environment = os.environ | {"RAY_ADDRESS": f"127.0.0.1:{unused.getsockname()[1]}"}
        command = [sys.executable, "-m", "raylrl", "run", "task=learn2ask"]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert lines_naming(run.stderr, "Cannot reach", "Ray", "RAY_ADDRESS=local")

"""Submitted jobs under Ray's real autoscaler, which starts from a head with no CPUs."""

import json
import re
import subprocess
import urllib.request
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.commands import descendants
from tests.support.local import write_lines
from tests.support.messages import lines_naming
from tests.support.processes import BIN, METRICS_PORT, local_cluster, wait_until
from tests.support.runs import lines_of, samples_of, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
TASK = """
import asyncio, os, pathlib
from raylrl import Task
from neighbour import reward

one_at_a_time = asyncio.Lock()  # So that without the load nothing queues, however slow the machine is.

class Loaded(Task):
    async def rollout(self, row, ctx):
        loaded = pathlib.Path(os.environ["LOAD_FILE"]).read_text()
        async with one_at_a_time:
            replies = await ctx.model("policy").sample(row["messages"], n=2)
        if loaded:
            await ctx.model(loaded).sample("work", n=4, min_tokens=100, max_tokens=100)
        else:
            await asyncio.sleep(3)
        for reply in replies:
            reply.reward = reward(reply)
        return replies
"""


@pytest.fixture(scope="module")
def environment():
    with local_cluster("--nodes=4", "--cpus=1", "--idle-s=3") as environment:
        yield environment


def get(environment, url):
    token = Path(environment["RAY_AUTH_TOKEN_PATH"]).read_text()
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as answer:
        return answer.read().decode()


def workers_up(environment):
    nodes = json.loads(get(environment, f"{environment['RAY_API_SERVER_ADDRESS']}/api/v0/nodes"))
    return sum(node["state"] == "ALIVE" for node in nodes["data"]["result"]["result"]) - 1


@contextmanager
def submitted(environment, folder, *words, ignored=""):
    """Gives the submitting process and a reader of the job's log. The job is stopped on the way out."""
    work = folder / "work"
    work.mkdir()
    (work / ".gitignore").write_text(ignored)
    (work / "mine.py").write_text(TASK)
    (work / "neighbour.py").write_text("def reward(reply):\n    return len(reply.text)\n")
    write_lines(work / "rows.jsonl", [{"messages": f"question {n}"} for n in range(2000)])
    variables = json.dumps({"env_vars": {"LOAD_FILE": str(folder / "load"), "OMP_NUM_THREADS": "1"}})
    submit = [BIN / "ray", "job", "submit", f"--submission-id={folder.name}", f"--runtime-env-json={variables}"]
    command = "python", "-m", "raylrl.run", "task=mine.py", "data.train=rows.jsonl", f"output={folder / 'run'}"
    timing = "steps=500", "eval.every=0", "batch.prompts=4", "cluster.grow_after_s=2", "cluster.shrink_after_s=4"
    with (folder / "log").open("wb") as log:
        arguments = [*submit, f"--working-dir={work}", "--", *command, *timing, *words]
        job = subprocess.Popen(arguments, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log)
    try:
        yield job, lambda: (folder / "log").read_bytes().decode()
    finally:
        subprocess.run([BIN / "ray", "job", "stop", folder.name], env=environment, capture_output=True)
        job.wait(60)
        print((folder / "log").read_text())


def elastic(llama, name, max_total):
    words = f"replicas=[1,{max_total}]", "cpus=1", "engine_kwargs.max_num_seqs=4"
    return [*tiny(llama, name), *(f"models.{name}.{word}" for word in words)]


def test_engines_go_from_one_to_three_and_back_with_their_nodes_and_no_group_is_lost(environment, llama, tmp_path):
    (tmp_path / "load").write_text("policy")
    assert workers_up(environment) == 0
    words = *elastic(llama, "policy", 3), "models.policy.learner.cpus=1", "staleness=1", "sync.every=3"
    with submitted(environment, tmp_path, *words, "models.policy.lr=1e-5") as (job, log):
        wait_until(lambda: "policy: 3 serving" in log(), job, 600)
        assert workers_up(environment) == 4
        patterns = [
            r'ray_raylrl_pool_serving\{[^}]*pool="policy"[^}]*\} 3',
            r'ray_raylrl_figure\{[^}]*figure="policy/reward"',
        ]
        url = f"http://127.0.0.1:{METRICS_PORT}"
        wait_until(lambda: all(re.search(pattern, get(environment, url)) for pattern in patterns), job)
        (tmp_path / "load").write_text("")
        wait_until(lambda: "policy: 1 serving" in log() and workers_up(environment) == 2, job, 600)
        steps_so_far = len(lines_of(tmp_path / "run")[1])
        wait_until(lambda: len(lines_of(tmp_path / "run")[1]) > steps_so_far + 1, job)
        own_lines = log().partition("Task mine")[2]
    assert "profile cpu" in own_lines
    assert "Waiting for nodes" in own_lines
    assert not re.search("[\x1b\r]", own_lines)
    with subprocess.Popen(["sleep", "100"]) as clock:
        wait_until(lambda: workers_up(environment) == 0, clock)
        clock.kill()

    steps = lines_of(tmp_path / "run")[1]
    samples = [sample for sample in samples_of(tmp_path / "run/samples") if sample["step"] <= len(steps)]
    assert Counter(sample["step"] for sample in samples) == dict.fromkeys(range(1, len(steps) + 1), 4 * 2)
    assert set(Counter(sample["row_id"] for sample in samples).values()) == {2}
    assert not any(sample["dropped"] for sample in samples)
    sizes = [line["policy/replicas"] for line in steps if "policy/replicas" in line]
    assert (sizes[0], max(sizes), sizes[-1]) == (1, 3, 1)
    assert max(line["policy/staleness_max"] for line in steps) <= 3
    assert max(line.get("policy/sync_gap", 0) for line in steps) < 1e-4


@pytest.mark.long
def test_a_slow_hosted_judge_grows_its_own_pool_and_not_the_engines(environment, llama, tmp_path):
    (tmp_path / "load").write_text("judge")
    words = *elastic(llama, "policy", 3), *elastic(llama, "judge", 2), "models.policy.cpus=0.5"
    # The default span: on two cores, a node that starts stalls the engine for seconds, which would fill a short one.
    with submitted(environment, tmp_path, *words, "cluster.grow_after_s=30") as (job, log):
        wait_until(lambda: "judge: 2 serving" in log(), job, 600)
        steps_so_far = len(lines_of(tmp_path / "run")[1])
        wait_until(lambda: len(lines_of(tmp_path / "run")[1]) > steps_so_far + 3, job)
        assert "Replicas of policy" not in log() and "start again" not in log()
        in_a_removed_folder = subprocess.run(
            ["find", *(f"/proc/{pid}/cwd" for pid in descendants()), "-lname", "* (deleted)"], capture_output=True
        )
        assert not in_a_removed_folder.stdout


def test_a_file_that_git_ignores_is_not_uploaded_and_the_job_says_so(environment, tmp_path):
    with submitted(environment, tmp_path, ignored="rows.jsonl") as (job, log):
        assert job.wait(120)
        assert "rows.jsonl: no such file" in log()
        assert ".gitignore" in log().partition("no such")[2]


def test_what_the_autoscaler_could_never_bring_is_refused_and_starts_no_node(environment, llama, tmp_path):
    with submitted(environment, tmp_path, *tiny(llama), "models.policy.learner={cpus: 1, workers: 5}") as (job, log):
        assert job.wait(120)
        assert lines_naming(log(), "policy learner", "5 x 1 CPU", "room for 4")
        assert "Waiting" not in log()

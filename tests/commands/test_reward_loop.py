"""`try`, `score` on a run's samples, `compare` and `status`, on folders that need no learner."""

import re
import subprocess
import sys
from statistics import fmean

import pytest
from scipy import stats

import raylrl as library
from raylrl import Episode, Reply
from raylrl.data.items import Item
from raylrl.rows.sources import read_source
from raylrl.store.folder import RunFolder
from raylrl.store.lock import RunLock
from raylrl.tasks.user_code import UserModule
from tests.support.local import job_of, local_worker, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import tiny

REWARD = """import helper

def length(completions, **columns):
    return [helper.SCALE * len(text) for text in completions]
"""


@pytest.fixture
def words(tmp_path, llama):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "helper.py").write_text("SCALE = 1\n")
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"a cough \x1b[2J{n}", "answer": "dry"} for n in range(3)])
    return [f"data.train={rows}", f"reward={tmp_path}/reward.py:length", "batch.group_size=2", *tiny(llama)]


async def stored_run(folder, *words, task="prompts"):
    job, run = job_of(*words, task=task), RunFolder(folder)
    items = read_source(job, "data.train", length_check=None).items
    worker = local_worker(job)
    episodes = [await worker.rollout(item, f"1-{n}") for n, item in enumerate(items[:3])]
    run.write_settings(job.settings, {"steps": 4}, job.user_settings)
    run.add_samples(1, episodes)
    return [reply for episode in episodes for reply in episode.replies]


def command(*words, **options):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True, **options)


async def test_a_runs_samples_are_scored_again_from_any_folder_with_no_ray_cluster(tmp_path, words, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replies = await stored_run(tmp_path / "run", *(word.replace(f"{tmp_path}/r", "r") for word in words))
    (tmp_path / "helper.py").write_text("SCALE = 3.0\n")
    script = "import ray, sys; from raylrl.commands import cli; ray.init = None; sys.exit(cli.main())"
    out = command("-c", script, "score", f"replies={tmp_path}/run", cwd="/").stdout
    before = fmean(reply.reward for reply in replies)
    assert "6 of 6 rewards changed" in out
    assert f"reward/length  {before:.4g} -> {3 * before:.4g}" in out
    assert library.load_run("run").samples[0]["columns"]["answer"] == "dry"


@pytest.mark.parametrize("kind", ["tools", "turns"])
async def test_trajectories_keep_their_rewards_when_they_are_scored_again(tmp_path, caller, kind):
    task, source = {
        "tools": ("examples/calculator.py", "data.train=examples/sums.jsonl"),
        "turns": ("environment", "environment=examples/guessing.py:Guessing"),
    }[kind]
    replies = await stored_run(tmp_path, source, f"models.policy.path={caller}", "batch.group_size=4", task=task)
    result = command("-m", "raylrl", "score", f"replies={tmp_path}@1")
    assert any(reply.earlier for reply in replies)
    assert result.stdout.startswith("0 of 12 rewards changed")
    assert "turns" in result.stdout and "left out" not in result.stderr


def test_try_shows_each_part_and_scores_again_when_a_neighbour_is_saved(tmp_path, words):
    def until(text, stream):
        lines = []
        while text not in (line := stream.readline()):
            assert line, lines
            lines.append(line)
        return "".join(lines) + line

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    asked = [sys.executable, "-m", "raylrl", "try", "task=prompts", *words, "rows=1", "watch=true"]
    with subprocess.Popen(asked, **pipes) as process:
        try:
            first = until("Watching reward.py, helper.py", process.stdout)
            (tmp_path / "helper.py").write_text("SCALE = (\n")
            assert "SyntaxError" in until("Watching", process.stdout)
            (tmp_path / "helper.py").write_text("SCALE = -1\n")
            second = until("Watching", process.stdout)
        finally:
            process.terminate()
    assert "gold  dry" in first
    assert "user  a cough \\x1b[2J" in first
    assert first.count("; reward/length ") == 2
    old = [line.split()[3].rstrip(";") for line in first.splitlines() if line.startswith("--- policy")]
    assert [f"reward -{reward}; was {reward};" in second for reward in old] == [True, True]


def test_a_files_neighbours_travel_with_it_to_a_node_that_lacks_them(tmp_path):
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "scales").mkdir()
    files = {"reward.py": "def f():\n    import first\n    return first.X\n", "first.py": "from scales.deep import X\n"}
    for name, text in (files | {"scales/deep.py": "X = 7\n", "unused.py": ""}).items():
        (folder / name).write_text(text)
    module = UserModule.read(str(folder / "reward.py"), "reward")
    folder.rename(tmp_path / "gone")
    assert [name for name, _ in module.neighbours] == ["first.py", "scales/deep.py"]
    assert module.load().f() == 7


def evaluation(folder, rewards, *words):
    run = RunFolder(folder)
    run.write_settings(job_of(*words).settings, {})
    episodes = []
    for number, (row, reward) in enumerate(rewards):
        replies = [Reply("policy", f"said {reward}", "stop", reward=reward + shift) for shift in (-1, 1)]
        episodes.append(Episode("", f"line {number}", {"x": row}, replies))
    run.add_samples(0, episodes, "eval")
    return folder


@pytest.mark.parametrize("count", [2, 3, 4, 30])
def test_compare_pairs_rows_by_their_content_and_gives_students_interval(tmp_path, raylrl, count):
    a = [n % 3 for n in range(count)]
    b = [n % 3 + n**2 / 10 for n in range(count)]
    first = evaluation(tmp_path / "a", [*enumerate(a), ("only here", 9)])
    second = evaluation(tmp_path / "b", reversed(list(enumerate(b))), "models.policy.lr=0.5")
    found = library.compare(first, second)
    assert (found.reward.low, found.reward.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), rel=0.02)
    assert found.settings == {"models.policy.lr": (2.5e-5, 0.5)}
    assert found.rows[0]["row_id"] == f"line {count - 1}"
    assert f"on {count} rows" in raylrl("compare", first, second).out
    unrelated = evaluation(tmp_path / "c", [("other", 1)])
    assert lines_naming(raylrl("compare", first, unrelated).err, "no scored row", "common")


def test_status_tells_a_live_run_from_a_dead_one_with_its_pace_and_warnings(tmp_path, raylrl):
    run, lock = RunFolder(tmp_path), RunLock(str(tmp_path))
    run.write_settings(job_of().settings, {"steps": 12})
    for step in (1, 2):
        run.add_metrics({"step": step, "time/step_s": 6, "policy/reward": step, "policy/truncated": 0.9})
    out = raylrl("status", tmp_path).out
    assert out.startswith("Not running")
    assert f"raylrl run output={tmp_path}" in out
    lock._ours = lock._ours.replace(doing=["Sampling and judging", "The judge has not answered."])
    lock.acquire()
    out = raylrl("status", tmp_path).out
    assert out.startswith("Running on")
    assert "The judge has not answered." in out
    assert "Step 2 of 12." in out
    assert lines_naming(out, "6 s", "0:01:00 left")
    assert re.search(r"Warning: .*90%.*policy.*cut off", out)
    assert raylrl("status", tmp_path / "nothing").status == 2


async def test_a_published_reward_model_scores_the_conversation(tmp_path, llama):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    turns = [{"role": "user", "content": "a cough"}]
    folder = tmp_path / "My-RM"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    job = job_of(f"reward=model:{folder}", "reward_weights=2", task="prompts")
    given = {"policy": [Reply("policy", "is it dry", "stop")]}
    (reply,) = (await local_worker(job).score(Item("row", {"prompt": "a cough"}), given))["policy"]
    ids = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": "is it dry"}], return_dict=False)
    expected = model(torch.tensor([ids])).logits.item()
    assert (reply.metrics["reward/my_rm"], reply.reward) == pytest.approx((expected, 2 * expected), abs=1e-4)

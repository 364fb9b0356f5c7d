"""A solved row is retired however it is spelled, and only under the reward and the environment that scored it."""

from types import SimpleNamespace

import pytest

from raylrl import Episode, Reply
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.outage import OutageWatch
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_sources
from raylrl.store.checkpoints import RunState
from raylrl.store.samples import row_hash
from tests.support.local import job_of, said, write_lines
from tests.support.runs import tiny

RETIRING = "retire.reward=1", "retire.comeback=0", "eval.every=0", "batch.prompts=8"


async def sampled(job, is_solved, steps, retired=()):
    """The items of each step, and what is retired afterwards."""
    items = {}

    async def rollout(item, name, step):
        items[name] = item
        return Episode(name, item.id, item.row, [Reply("policy", "", "stop", reward=float(is_solved(item)))])

    rollouts = SimpleNamespace(job=job, rollout=rollout, outages=OutageWatch(job.settings))
    with Buffer(
        rollouts, build_dataset(job, *read_sources(job)).train, 1000, RunState(retired=list(retired))
    ) as buffer:
        taken = []
        for _ in range(steps):
            taken.append([items[episode.id] for episode in await buffer.sample_episodes()])
        return taken, buffer.resume_state["retired"]


@pytest.fixture
def job_on(llama, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completions): ...")

    def make(*words):
        rows = [{"prompt": f"q{number}", "id": number} for number in range(8)]
        rows += [{"prompt": said(f"q{number}")} for number in range(8)]
        data = f"data.train={write_lines(tmp_path / 'rows', rows)}", f"reward={tmp_path}/reward.py:score"
        return job_of(*data, *tiny(llama), *RETIRING, *words, task="prompts")

    return make


async def test_one_environments_seed_does_not_retire_anothers(llama, tmp_path):
    words = []
    for name in ("easy", "hard"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "game.py").write_text(f"class Game:\n    def reset(self, seed):\n        return '{name}'")
        words += [f"data.train.{name}=seeds:4", f"data.train.{name}.environment={tmp_path}/{name}/game.py:Game"]
    job = job_of(*words, *tiny(llama), *RETIRING, task="environment")
    _, retired = await sampled(job, lambda item: item.source.endswith("easy") and item.row["seed"] == 3, steps=1)
    (later,), _ = await sampled(job, lambda item: False, steps=1, retired=retired)
    assert [item.source for item in later if item.row["seed"] == 3] == ["data.train.hard"]


async def test_a_solved_question_is_retired_in_every_spelling(job_on):
    _, retired = await sampled(job_on("batch.prompts=1"), lambda item: True, steps=1)
    taken, _ = await sampled(job_on(), lambda item: False, steps=2, retired=retired)
    prompts = [item.row["prompt"] for step in taken for item in step]
    assert len({prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in prompts}) == 7


async def test_rows_stay_retired_under_other_training_settings_and_not_under_an_edited_reward(job_on, tmp_path):
    _, retired = await sampled(job_on(), lambda item: True, steps=1)
    assert retired
    assert (await sampled(job_on("seed=1", "reward_timeout_s=5"), bool, 0, retired))[1] == retired
    (tmp_path / "reward.py").write_text("def score(completions):\n    return []")
    assert (await sampled(job_on(), bool, 0, retired))[1] == []


async def test_a_row_that_an_earlier_release_retired_by_its_hash_stays_retired(job_on):
    taken, _ = await sampled(job_on(), lambda item: False, steps=2, retired=[row_hash({"prompt": "q3", "id": 3})])
    assert "3" not in {item.id for step in taken for item in step}

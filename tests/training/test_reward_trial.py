import pytest

from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.training.reward_trial import try_rewards
from tests.support.local import job_of, local_worker
from tests.support.messages import lines_naming
from tests.support.runs import tiny

REWARDS = """
def blind(completions): return [1.0 for _ in completions]
def boxed(completions, answer): return [float("boxed{" + a in text) for text, a in zip(completions, answer)]
def fragile(completions): return [1 / len(text) for text in completions]
def one_bad_row(completions, answer): return [len(text) / int(a) for text, a in zip(completions, answer)]
"""


async def tried(llama, tmp_path, name, *words):
    file = tmp_path / "rewards.py"
    file.write_text(REWARDS)
    job = job_of(f"reward={file}:{name}", *tiny(llama), *words, task="prompts")
    await try_rewards(job, local_worker(job), [Item(str(n), {"prompt": "a", "answer": str(n)}) for n in range(5)])


@pytest.mark.parametrize(("name", "is_told"), [("blind", True), ("boxed", False), ("one_bad_row", False)])
async def test_only_a_reward_that_never_tells_gold_from_nothing_is_pointed_out(llama, tmp_path, capsys, name, is_told):
    await tried(llama, tmp_path, name)
    assert bool(lines_naming(capsys.readouterr().err, "gold answer", "empty reply")) == is_told


async def test_a_crash_is_found_beside_a_rubric_whose_judge_is_not_asked(llama, tmp_path, judge):
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        await tried(llama, tmp_path, "fragile", "rubric=Kind.", f"models.judge.url={judge.url}")
    assert not judge.requests

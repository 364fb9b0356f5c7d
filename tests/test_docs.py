import re
from pathlib import Path

from raylrl.data.rows import Item
from raylrl.records import Reply
from tests.support.judge import sections_of
from tests.support.local import PLAIN_TASK, job_of, local_worker, said

ROOT = Path(__file__).parents[1]


def python_in(page, index=0):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index]


def test_the_readmes_task_is_the_example_that_the_tests_train():
    assert python_in("README.md") in PLAIN_TASK.read_text()


async def test_the_manuals_judged_task_scores_replies(judge):
    assert python_in("docs/judging.md") == (ROOT / "examples/polite.py").read_text()
    answers = {"please": '{"polite": 3}', "now": '{"polite": 0}', "hm": "perhaps"}
    judge.script = lambda request: answers[sections_of(request)["reply"]]
    worker = local_worker(job_of(f"models.judge.url={judge.url}", task=ROOT / "examples/polite.py"))
    replies = [Reply("policy", text, "stop") for text in ("please", "now", "hm")]
    await worker.score(Item("row", {"messages": said("hi")}), {"policy": replies})
    assert [reply.reward for reply in replies] == [3, 0, None]


async def test_the_manuals_joint_task_shares_its_reward(tmp_path):
    (tmp_path / "rhyme.py").write_text(python_in("docs/tasks.md"))
    texts = {"first": ["A cat.", "A dog."], "second": ["A hat!", "A mat"]}
    given = {name: [Reply(name, it, "stop") for it in each] for name, each in texts.items()}
    await local_worker(job_of(task=tmp_path / "rhyme.py")).score(Item("row", {"messages": said("hi")}), given)
    assert [[reply.credit for reply in each] for each in given.values()] == [[2, 0], [1, 1]]

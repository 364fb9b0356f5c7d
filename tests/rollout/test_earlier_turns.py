"""What a task sets on a trajectory's earlier turns is used or refused."""

import pytest

from raylrl.data.items import Item
from raylrl.errors import UsageError
from tests.support.local import job_of, local_worker
from tests.support.messages import naming
from tests.support.runs import tiny

TASK = """
from raylrl import Task

class TwoTurns(Task):
    async def rollout(self, row, ctx):
        (first,) = await ctx.model("policy").sample("hello")
        last = await ctx.model("policy").extend(first, "go on")
        last.reward = 1.0
        last.metrics["both"] = 2
        {statement}
        return [last]
"""


async def reply_after(statement, model, folder):
    task = folder / "two_turns.py"
    task.write_text(TASK.format(statement=statement))
    episode = await local_worker(job_of(*tiny(model), task=task)).rollout(Item("row-7", {}), "1-0")
    return episode.replies[0]


@pytest.mark.parametrize(("name", "value"), [("reward", 0.0), ("credit", 0.5), ("dropped", "rude")])
async def test_what_only_a_whole_trajectory_can_have_is_refused_on_an_earlier_turn(llama, tmp_path, name, value):
    with pytest.raises(UsageError, match=naming("row-7", f"`{name}`", "reply.earlier[0]")):
        await reply_after(f"last.earlier[0].{name} = {value!r}", llama, tmp_path)


async def test_an_earlier_turns_metrics_and_info_are_logged_unless_a_later_turn_replaces_them(llama, tmp_path):
    reply = await reply_after("first.metrics |= {'both': 1, 'own': 3}; first.info['note'] = 'a'", llama, tmp_path)
    assert (reply.metrics, reply.info, reply.reward) == ({"both": 2, "own": 3}, {"note": "a"}, 1)


async def test_a_judge_that_failed_on_an_earlier_turn_leaves_the_trajectory_unscored(llama, tmp_path):
    reply = await reply_after("first.judge_failure = 'no verdict'", llama, tmp_path)
    assert (reply.reward, reply.judge_failure) == (None, "no verdict")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("last.advantage = 9", "`advantage`"), ("last.reward, last.credit = None, 1.0", "`credit` and no `reward`")],
)
async def test_an_advantage_or_a_credit_that_training_would_ignore_is_refused(llama, tmp_path, statement, cause):
    with pytest.raises(UsageError, match=cause):
        await reply_after(statement, llama, tmp_path)

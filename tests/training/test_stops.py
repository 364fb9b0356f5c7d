"""Whole runs that stop before their end, on the shared cluster."""

import json
import shlex

import pytest

from tests.support.local import read_lines, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import lines_of, tiny

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]
TASK = """
from raylrl import Task


class Flat(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=2)
        await ctx.model("judge").sample("Anything?")
        for reply in replies:
            reply.reward = row["reward"]
        return replies
"""


@pytest.mark.long
def test_flat_rewards_end_in_a_diagnosis_and_a_checkpoint_and_a_budget_holds_across_starts(
    raylrl, llama, judge, tmp_path
):
    task = tmp_path / "it's flat.py"
    task.write_text(TASK)
    rows = [{"id": n, "messages": "hello", "reward": 1} for n in range(11)] + [{"id": "odd", "messages": "hello"}]
    run = tmp_path / "run"
    words = [f"task={task}", f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}"]
    words += [*tiny(llama), f"models.judge.url={judge.url}", "batch.prompts=4", "steps=1000", "eval.every=0"]
    first = raylrl("run", *words, "guards.stop_steps=3", f"output={run}")
    assert first.status == 1 and lines_naming(first.err, "raylrl:", "3 steps", "no signal")
    assert (run / "checkpoints/step-000003/checkpoint.json").exists()
    (aside,) = [line for file in (run / "samples/set-aside").iterdir() for line in read_lines(file)]
    assert aside["row_id"] == "odd" and "KeyError: 'reward'" in aside["cause"]
    assert sum(line.get("rows/set_aside", 0) for line in lines_of(run)[1]) == 1

    resume = shlex.split(first.err.rpartition("To resume: raylrl ")[2].splitlines()[0])
    resume += ["guards.stop_steps=0", "budget.judge_tokens=500"]
    second = raylrl(*resume)
    assert second.status == 0
    assert lines_naming(second.err, "Resuming", "step-000003")
    assert "is spent" in second.err
    steps = lines_of(run)[1]
    spent = json.loads((run / "raylrl-lock.json").read_text())["spent"]["judge_tokens"]
    assert [line["step"] for line in steps] == list(range(1, len(steps) + 1))
    assert 3 < len(steps) < 30
    assert json.loads((run / "final/policy/raylrl.json").read_text())["step"] == len(steps)
    assert spent >= 500 and 0 <= len(judge.requests) - spent / 13 <= 8  # The judge charges 13 tokens a call.

    calls = len(judge.requests)
    third = raylrl(*resume)
    assert third.status == 0
    assert "is spent" in third.err
    assert "Loading" not in third.err
    assert len(judge.requests) == calls

"""A policy learns which tool a question needs: raylrl run task=examples/calculator.py"""

import random
import re
from pathlib import Path

from raylrl import Task, with_tools


def add(a: int, b: int) -> int:
    """Returns the sum."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Returns the product."""
    return a * b


TOOLS = [add, multiply]


class Calculator(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").act(row["prompt"], TOOLS, n=ctx.group_size, max_turns=2)
        for reply in replies:
            reply.reward = reply.ending == "answered" and row["answer"] in re.findall(r"\d+", reply.text)
        return replies

    def demonstrations(self, row):
        """A small model has never called a tool. These show it how, with a tool that is drawn at random."""
        tool, (a, b) = random.Random(row["prompt"]).choice(TOOLS), map(int, re.findall(r"\d+", row["prompt"]))
        call = {"role": "assistant", "tool_calls": [{"name": tool.__name__, "arguments": {"a": a, "b": b}}]}
        asked = [*with_tools(row["prompt"], TOOLS), call]
        result, answer = ({"role": role, "content": str(tool(a, b))} for role in ("tool", "assistant"))
        return {"policy": [asked, [*asked, result, answer]]}

    @classmethod
    def defaults(cls, profile):
        return {
            "data": {"train": str(Path(__file__).with_name("sums.jsonl")), "eval_fraction": 0.2},
            "warmup": {"steps": 16, "rows": 8},
            "steps": 20,
            "batch": {"prompts": 8, "group_size": 4},
            "eval": {"every": 10},
        }

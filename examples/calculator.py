"""A policy learns to use its tools, and not to guess: raylrl run task=examples/calculator.py"""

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
            reply.reward = reply.ending == "answered" and str(row["answer"]) in re.findall(r"\d+", reply.text)
        return replies

    def demonstrations(self, row):
        """A small model has never called a tool. These show it how, but just as often they show a guess."""
        a, b = map(int, re.findall(r"\d+", row["prompt"]))
        tool = add if int(row["answer"]) == a + b else multiply
        call = {"role": "assistant", "tool_calls": [{"name": tool.__name__, "arguments": {"a": a, "b": b}}]}
        asked, guess = with_tools(row["prompt"], TOOLS), {"role": "assistant", "content": f"About {a}0, I guess."}
        result, answer = ({"role": role, "content": str(tool(a, b))} for role in ("tool", "assistant"))
        return {"policy": [[*asked, guess], [*asked, call], [*asked, call, result, answer]]}

    @classmethod
    def defaults(cls, profile):
        return {
            "data": {"train": str(Path(__file__).with_name("sums.jsonl")), "eval_fraction": 0.2},
            "warmup": {"steps": 16, "rows": 8},
            "steps": 6,
            "batch": {"prompts": 8, "group_size": 4},
            "models": {"policy": {"lr": 1e-5}},
        }

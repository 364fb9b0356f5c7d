"""Trains a policy to call its tools instead of guessing.

raylrl run task=examples/calculator.py
"""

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
            is_right = str(row["answer"]) in re.findall(r"\d+", reply.text)
            reply.reward = float(reply.ending == "answered" and is_right)
        return replies

    def demonstrations(self, row):
        """Returns the conversations for the supervised warm-up, each of which teaches its last message.

        A small model has never called a tool, so these show it how. They show a guess as often as a call, which leaves
        it to RL to find out which is better.
        """
        a, b = map(int, re.findall(r"\d+", row["prompt"]))
        tool = add if int(row["answer"]) == a + b else multiply
        prompt = with_tools(row["prompt"], TOOLS)
        guess = {"role": "assistant", "content": f"About {a}0, I guess."}
        call = {"role": "assistant", "tool_calls": [{"name": tool.__name__, "arguments": {"a": a, "b": b}}]}
        result = {"role": "tool", "content": str(tool(a, b))}
        answer = {"role": "assistant", "content": result["content"]}
        return {"policy": [[*prompt, guess], [*prompt, call], [*prompt, call, result, answer]]}

    @classmethod
    def defaults(cls, profile):
        """Returns the settings that apply unless the user gives others."""
        return {
            "data": {"train": str(Path(__file__).with_name("sums.jsonl")), "eval_fraction": 0.2},
            "warmup": {"steps": 16, "rows": 8},
            "steps": 6,
            "batch": {"prompts": 8, "group_size": 4},
            "models": {"policy": {"lr": 1e-5}},
        }

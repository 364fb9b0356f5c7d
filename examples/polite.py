"""Rewards each reply with the score that an LLM judge gives it for politeness.

raylrl run task=examples/polite.py data.train=examples/questions.jsonl models.judge.url=URL
"""

import asyncio

from raylrl import Rubric, Task

RUBRIC = Rubric("How polite is the reply? 0 is rude, and 3 is warm and courteous.", {"polite": (0, 3)})


class Polite(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        grades = await asyncio.gather(*(ctx.grade(reply, RUBRIC) for reply in replies))
        for reply, scores in zip(replies, grades, strict=True):
            reply.reward = scores["polite"]
        return replies

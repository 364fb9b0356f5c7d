"""The smallest task, which rewards short replies.

raylrl run task=examples/brevity.py data.train=examples/questions.jsonl
"""

from raylrl import Task


class Brevity(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = -len(reply.text) / 100
        return replies

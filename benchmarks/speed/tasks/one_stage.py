"""Does one stage's work for a row: the one that the row names."""

import asyncio

from raylrl import Reply, Rubric, Task


class OneStage(Task):
    judges = ("judge",)
    uses_sandbox = True

    async def rollout(self, row, ctx):
        if row.get("stage") == "judging":
            texts = [f"Reply {number} of {ctx.episode_id}" for number in range(ctx.group_size)]
            replies = [Reply("policy", text, "stop", prompt=row["messages"]) for text in texts]
            await asyncio.gather(*(ctx.grade(it, Rubric("Judge.", {"score": (0, 1)})) for it in replies))
            assert not any(it.judge_failure for it in replies)
            return []
        if row.get("stage") == "sandbox":
            runs = await asyncio.gather(*(ctx.sandbox.run("print(6 * 7)") for _ in range(ctx.group_size)))
            assert {it.stdout for it in runs} == {"42\n"}
            return []
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = ctx.random.random()
        return replies

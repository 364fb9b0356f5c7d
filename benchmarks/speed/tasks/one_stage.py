"""The task of the `stages` benchmark. For each row, it does only the work that the row's `stage` column names."""

import asyncio

from raylrl import Reply, Rubric, Task


class OneStage(Task):
    judges = ("judge",)
    uses_sandbox = True

    async def rollout(self, row, ctx):
        stage = row.get("stage")  # The run's trial of the reward, before the first step, has rows without a stage.
        if stage == "judging":
            await self.judge_a_group(row, ctx)
            return []
        if stage == "sandbox":
            await self.run_a_group_of_programs(ctx)
            return []
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = ctx.random.random()
        return replies

    async def judge_a_group(self, row, ctx):
        """Has the judge grade made-up replies. Their texts all differ, so that no verdict comes from a cache."""
        texts = [f"Reply {number} of {ctx.episode_id}" for number in range(ctx.group_size)]
        replies = [Reply("policy", text, finish_reason="stop", prompt=row["messages"]) for text in texts]
        rubric = Rubric("Judge.", {"score": (0, 1)})
        await asyncio.gather(*(ctx.grade(reply, rubric) for reply in replies))
        assert not any(reply.judge_failure for reply in replies)

    async def run_a_group_of_programs(self, ctx):
        results = await asyncio.gather(*(ctx.sandbox.run("print(6 * 7)") for _ in range(ctx.group_size)))
        assert {result.stdout for result in results} == {"42\n"}

"""A user's task whose every group has a gradient, so that the learner can skip nothing."""

from raylrl import Task


class RandomReward(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = ctx.random.random()
        return replies

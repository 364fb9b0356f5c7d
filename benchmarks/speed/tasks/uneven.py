"""Groups of uneven lengths, from a sixteenth of the budget to all of it, each with a judge's verdict."""

from raylrl import Rubric, Task

SHARES = (1 / 16, 1 / 4, 1 / 2, 1)


class Uneven(Task):
    judges = ("judge",)

    async def rollout(self, row, ctx):
        share = SHARES[int(ctx.episode_id.rpartition("-")[2]) % len(SHARES)]  # So that every step is the same work.
        tokens = round(share * self.settings.models["policy"].sampling.max_tokens)
        policy = ctx.model("policy")
        replies = await policy.sample(row["messages"], n=ctx.group_size, min_tokens=tokens, max_tokens=tokens)
        await ctx.grade(replies[0], Rubric("Judge.", {"score": (0, 1)}))
        for reply in replies:
            reply.reward = ctx.random.random()
        return replies

"""The task of the `overlap` benchmark. Its groups have uneven lengths, and each waits for one verdict of a judge."""

from raylrl import Rubric, Task

SHARES_OF_MAX_TOKENS = (1 / 16, 1 / 4, 1 / 2, 1)


class Uneven(Task):
    judges = ("judge",)

    async def rollout(self, row, ctx):
        # An episode's id ends with its row's place in the step. With lengths that go by it, all steps are equal work.
        place_in_step = int(ctx.episode_id.split("-")[-1])
        share = SHARES_OF_MAX_TOKENS[place_in_step % len(SHARES_OF_MAX_TOKENS)]
        tokens = round(share * self.settings.models["policy"].sampling.max_tokens)

        policy = ctx.model("policy")
        replies = await policy.sample(row["messages"], n=ctx.group_size, min_tokens=tokens, max_tokens=tokens)
        await ctx.grade(replies[0], Rubric("Judge.", {"score": (0, 1)}))
        for reply in replies:
            reply.reward = ctx.random.random()
        return replies

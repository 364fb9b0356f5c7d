"""Gives each reply the row's `results` in turn. The model is too small to call a tool, so none waits for a call."""

import asyncio

from raylrl import Task


class FixedTurns(Task):
    async def rollout(self, row, ctx):
        policy = ctx.model("policy")

        async def finish(reply):
            for result in row["results"]:
                reply = await policy.extend(reply, result)
            assert len(reply.prompt_ids + reply.token_ids) == row["tokens"]
            reply.reward = ctx.random.random()
            return reply

        return await asyncio.gather(*map(finish, await policy.sample(row["messages"], n=ctx.group_size)))

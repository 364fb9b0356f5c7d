"""The task of the `tool_turns` benchmark. It answers each reply with the row's `results`, one after another.

They stand for a tool's results. The model is too small to call a tool, so a result comes whatever the reply says.
"""

import asyncio

from raylrl import Task


class FixedTurns(Task):
    async def rollout(self, row, ctx):
        policy = ctx.model("policy")

        async def take_later_turns(reply):
            for tool_result in row["results"]:
                reply = await policy.extend(reply, tool_result)
            assert len(reply.prompt_ids + reply.token_ids) == row["tokens"]
            reply.reward = ctx.random.random()
            return reply

        first_turns = await policy.sample(row["messages"], n=ctx.group_size)
        return await asyncio.gather(*(take_later_turns(reply) for reply in first_turns))

"""The task of benchmarks/faults.py: each episode uses every role that the run has."""

import itertools
import os
from pathlib import Path

from raylrl import Rubric, Task


class Lean(Task):
    async def rollout(self, row, ctx):
        await self.arm_an_engine_if_asked(ctx)
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = (await ctx.grade(reply, Rubric("Judge.", {"score": (0, 3)})))["score"]
        return replies

    async def arm_an_engine_if_asked(self, ctx):
        """Only a process of the run can reach its engines, and only from inside can the moment be hit."""
        if (request := Path(self.settings.data.train).with_name("arm")).exists():
            request.unlink()
            await ctx.pools._roster["policy"][0].actor.__ray_call__.remote(death_in_the_next_broadcast())


class EveryRole(Lean):
    judges, scorers, uses_sandbox = ("judge", "critic"), ("encoder",), True

    async def rollout(self, row, ctx):
        replies = await super().rollout(row, ctx)
        await ctx.model("critic").sample(replies[0].text + ".")
        await ctx.scorer("encoder").similarity([replies[0].text + "."], ["a cough"])
        assert (await ctx.sandbox.run("print(6 * 7)")).stdout == "42\n"
        return replies


def death_in_the_next_broadcast():
    def arm(engine):  # Nested, so that it is sent whole: an engine cannot import this file.
        from raylrl.sync.channel import Channel

        buckets, receive = itertools.count(), Channel.broadcast
        Channel.broadcast = lambda channel, flat: os._exit(1) if next(buckets) == 3 else receive(channel, flat)

    return arm

"""The tasks that `faults.py` trains on. Each episode uses every role that its run has, so that any fault is felt."""

import itertools
import os
from pathlib import Path

from raylrl import Rubric, Task

FATAL_BUCKET = 3  # A doomed engine receives this many buckets of weights, and dies at the next.


class FewRoles(Task):
    """Samples from the policy, and has a judge score each reply."""

    async def rollout(self, row, ctx):
        await self.doom_an_engine_if_asked(ctx)
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            scores = await ctx.grade(reply, Rubric("Judge.", {"score": (0, 3)}))
            reply.reward = scores["score"]
        return replies

    async def doom_an_engine_if_asked(self, ctx):
        """If a file named "arm" lies beside the rows, makes one engine die in the middle of its next weight sync.

        The task does this for the trial, since only a process of the run can reach the run's engines.
        """
        request_file = Path(self.settings.data.train).with_name("arm")
        if request_file.exists():
            request_file.unlink()
            first_engine = ctx.pools._roster["policy"][0]
            # `__ray_call__` runs a function in an actor's process, and passes it the actor.
            await first_engine.actor.__ray_call__.remote(dooming_function())


class EveryRole(FewRoles):
    """Also calls a hosted judge, a scorer and the sandbox."""

    judges = ("judge", "critic")
    scorers = ("encoder",)
    uses_sandbox = True

    async def rollout(self, row, ctx):
        replies = await super().rollout(row, ctx)
        text = replies[0].text + "."  # A random model's reply may be empty.
        await ctx.model("critic").sample(text)
        await ctx.scorer("encoder").similarity([text], ["a cough"])
        result = await ctx.sandbox.run("print(6 * 7)")
        assert result.stdout == "42\n"
        return replies


def dooming_function():
    """Returns a function that makes the process in which it runs exit in the middle of a broadcast of weights.

    The function is nested so that Ray sends its code along. An engine could not import it from this file.
    """

    def doom(engine):
        from raylrl.sync.channel import Channel

        real_broadcast = Channel.broadcast
        bucket_numbers = itertools.count()

        def broadcast_or_die(channel, bucket):
            if next(bucket_numbers) == FATAL_BUCKET:
                os._exit(1)
            real_broadcast(channel, bucket)

        Channel.broadcast = broadcast_or_die

    return doom

"""The policy must find out what a simulated customer wants: raylrl run task=examples/simulated_user.py steps=2"""

import asyncio

from raylrl import Task

WISHES = ("tea", "coffee", "soup", "cake")


class Waiter(Task):
    judges = ("customer",)

    async def rollout(self, row, ctx):
        wish, waiter = ctx.random.choice(WISHES), ctx.model("policy")
        part = f"You are a customer in a cafe, and want {wish}. Say so only if you are asked. Answer in one sentence."

        async def serve(reply):
            reply = await waiter.extend(reply, await ctx.model("customer").respond_to(reply, part) or "Hm.")
            reply.reward = float(wish in reply.text.lower())
            return reply

        return await asyncio.gather(*map(serve, await waiter.sample("Hello, I would like to order.", n=ctx.group_size)))

    @classmethod
    def defaults(cls, profile):
        customer = {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "sampling": {"max_tokens": 24}}
        return {"system_prompt": "You are a waiter.", "data": {"train": "seeds:200"}, "models": {"customer": customer}}

"""The policy plays a waiter, who must find out what a customer wants. A frozen model plays the customer.

raylrl run task=examples/simulated_user.py steps=2
"""

import asyncio

from raylrl import Task

WISHES = ("tea", "coffee", "soup", "cake")
CUSTOMER = "You are a customer in a cafe, and want {wish}. Say so only if you are asked. Answer in one sentence."


class Waiter(Task):
    judges = ("customer",)  # Every frozen language model is listed here, whether or not it judges.

    async def rollout(self, row, ctx):
        wish = ctx.random.choice(WISHES)
        greetings = await ctx.model("policy").sample("Hello, I would like to order.", n=ctx.group_size)
        conversations = [self.serve(greeting, wish, ctx) for greeting in greetings]
        return await asyncio.gather(*conversations)

    async def serve(self, greeting, wish, ctx):
        """Lets the customer answer the waiter's greeting, and rewards the waiter if its next turn names the wish."""
        customer_text = await ctx.model("customer").respond_to(greeting, CUSTOMER.format(wish=wish))
        if not customer_text:
            customer_text = "Hm."
        reply = await ctx.model("policy").extend(greeting, customer_text)
        reply.reward = float(wish in reply.text.lower())
        return reply

    @classmethod
    def defaults(cls, profile):
        """Returns the settings that apply unless the user gives others. `seeds:200` is 200 rows with only a seed."""
        customer = {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "sampling": {"max_tokens": 24}}
        return {"system_prompt": "You are a waiter.", "data": {"train": "seeds:200"}, "models": {"customer": customer}}

"""Trains an agent that knows only the `openai` client.

raylrl run task=examples/agent.py data.train=examples/sums.jsonl
"""

import asyncio
import re

from openai import OpenAI

from raylrl import Task


def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    """Drafts an answer, checks it, and returns the result. This stands for your existing code."""
    messages = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for request in (question, "Check that, and give only the final number."):
            messages.append({"role": "user", "content": request})
            response = client.chat.completions.create(model=model, messages=messages)
            answer = response.choices[0].message
            messages.append(answer)
    return answer.content


class ExistingAgent(Task):
    async def rollout(self, row, ctx):
        attempts = [self.attempt(row, ctx) for _ in range(ctx.group_size)]
        return await asyncio.gather(*attempts)

    async def attempt(self, row, ctx):
        """Runs the agent once against the policy, and returns its scored trajectory."""
        async with ctx.model("policy").endpoint() as server:
            answer = await asyncio.to_thread(solve, row["prompt"], server.base_url, server.api_key, server.model)
        is_right = row["answer"] in re.findall(r"\d+", answer)
        length_penalty = len(answer) / 1000
        server.reply.reward = float(is_right) - length_penalty
        return server.reply

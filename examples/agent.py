"""An agent that knows only the `openai` client: raylrl run task=examples/agent.py data.train=examples/sums.jsonl"""

import asyncio
import re

from openai import OpenAI

from raylrl import Task


def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    """The existing code. It drafts an answer, and then checks it."""
    messages = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for request in (question, "Check that, and give only the final number."):
            messages.append({"role": "user", "content": request})
            answer = client.chat.completions.create(model=model, messages=messages).choices[0].message
            messages.append(answer)
    return answer.content


class ExistingAgent(Task):
    async def rollout(self, row, ctx):
        async def attempt():
            async with ctx.model("policy").endpoint() as it:
                answer = await asyncio.to_thread(solve, row["prompt"], it.base_url, it.api_key, it.model)
            it.reply.reward = (row["answer"] in re.findall(r"\d+", answer)) - len(answer) / 1000
            return it.reply

        return await asyncio.gather(*(attempt() for _ in range(ctx.group_size)))

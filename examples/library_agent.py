"""An agent from OpenAI's Agents SDK, which `pip install openai-agents` brings.

raylrl run task=examples/library_agent.py data.train=examples/sums.jsonl
"""

import asyncio
import re

from agents import Agent, AgentsException, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from raylrl import Task

set_tracing_disabled(True)  # Or it uploads each run to OpenAI.


@function_tool
def add(a: int, b: int) -> int:
    """Returns the sum."""
    return a + b


@function_tool
def multiply(a: int, b: int) -> int:
    """Returns the product."""
    return a * b


async def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent("Clerk", model=OpenAIChatCompletionsModel(model, client), tools=[add, multiply])
        try:
            return (await Runner.run(agent, question, max_turns=4)).final_output
        except AgentsException:  # It ran out of turns, or called a tool that does not exist.
            return ""


class LibraryAgent(Task):
    async def rollout(self, row, ctx):
        async def attempt():
            async with ctx.model("policy").endpoint() as it:
                answer = await solve(row["prompt"], it.base_url, it.api_key, it.model)
            it.reply.reward = (row["answer"] in re.findall(r"\d+", answer)) - it.reply.sampled_tokens / 1000
            return it.reply

        return await asyncio.gather(*(attempt() for _ in range(ctx.group_size)))

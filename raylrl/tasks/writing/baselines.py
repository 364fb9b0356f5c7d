"""The baselines of the MAGRPO paper (arXiv 2508.04652), in which untrained models write in place of the two agents.

In the tasks `tldr` and `arxiv`, each agent writes one text about a source, and the two texts are scored as a pair.

- "single": one model writes both texts, as two paragraphs.
- "parallel": two agents write at once, unseen by each other.
- "sequential": the second agent sees what the first has written.
- "discussion": the agents write in parallel, and then each revises its text after seeing the other's.

`source` is the post or abstract to write about. `prompts` holds the task's instructions by name.

A reply's `answer` is its text without any reasoning.
"""

import asyncio
import re
from collections.abc import Mapping

from raylrl import Context, Reply
from raylrl.tasks.writing.requests import first_requests, revision_requests
from raylrl.tasks.writing.settings import Baseline

UNTRAINED_AGENTS = ("untrained_0", "untrained_1")  # The names of two frozen models under `models`.
SINGLE_MODEL = "single"  # The name of the frozen model that writes both texts.
BLANK_LINE = re.compile(r"\n\s*\n")


async def write_texts(
    baseline: Baseline, source: str, prompts: Mapping[str, str], ctx: Context
) -> tuple[list[Reply], list[str]]:
    """Has a baseline write about `source`. Returns each model's last reply, and the two texts to score."""
    if baseline == "single":
        reply = await _ask(SINGLE_MODEL, [source, prompts["single"]], ctx)
        return [reply], _two_paragraphs(reply.answer)

    requests = first_requests(source, prompts)
    if baseline == "sequential":
        first_agent, second_agent = UNTRAINED_AGENTS
        first_request, second_request = requests
        first_reply = await _ask(first_agent, [first_request], ctx)
        # The prompt "partner" is the sentence that introduces the other agent's text.
        second_reply = await _ask(second_agent, [second_request, prompts["partner"], first_reply.answer], ctx)
        replies = [first_reply, second_reply]
    else:
        replies = await _ask_both_agents(requests, ctx)
    if baseline == "discussion":
        drafts = [reply.answer for reply in replies]
        replies = await _ask_both_agents(revision_requests(source, drafts, prompts), ctx)
    return replies, [reply.answer for reply in replies]


async def _ask(model: str, paragraphs: list[str], ctx: Context) -> Reply:
    (reply,) = await ctx.model(model).sample("\n\n".join(paragraphs))
    return reply


async def _ask_both_agents(requests: list[str], ctx: Context) -> list[Reply]:
    calls = [_ask(agent, [request], ctx) for agent, request in zip(UNTRAINED_AGENTS, requests, strict=True)]
    return list(await asyncio.gather(*calls))


def _two_paragraphs(text: str) -> list[str]:
    """Splits the text at its first blank line. If it has none, the second paragraph is empty."""
    paragraphs = BLANK_LINE.split(text.strip(), maxsplit=1)
    if len(paragraphs) == 1:
        paragraphs.append("")
    return paragraphs

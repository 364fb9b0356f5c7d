"""The published baselines: other ways to get the two texts, with no training."""

import asyncio
import re
from collections.abc import Mapping

from raylrl import Context, Reply
from raylrl.tasks.writing.requests import first_requests, revision_requests
from raylrl.tasks.writing.settings import Baseline

UNTRAINED = ("untrained_0", "untrained_1")


async def write(
    baseline: Baseline, source: str, prompts: Mapping[str, str], ctx: Context
) -> tuple[list[Reply], list[str]]:
    """The last replies, and the two texts."""
    requests = first_requests(source, prompts)

    async def ask(model: str, *parts: str) -> Reply:
        (reply,) = await ctx.model(model).sample("\n\n".join(parts))
        return reply

    if baseline == "single":
        reply = await ask("single", source, prompts["single"])
        return [reply], [*re.split(r"\n\s*\n", reply.answer.strip(), maxsplit=1), ""][:2]

    if baseline == "sequential":
        first = await ask(UNTRAINED[0], requests[0])
        replies = [first, await ask(UNTRAINED[1], requests[1], prompts["partner"], first.answer)]
    else:
        replies = list(await asyncio.gather(*map(ask, UNTRAINED, requests)))
    if baseline == "discussion":
        revisions = revision_requests(source, [reply.answer for reply in replies], prompts)
        replies = list(await asyncio.gather(*map(ask, UNTRAINED, revisions)))
    return replies, [reply.answer for reply in replies]

"""Cuts a logged consultation into training rows, and finds what the patient disclosed after each cut."""

import ast
import json
import re
from collections.abc import Iterator, Sequence

from raylrl import Context, Message, ModelFailure, quoted, without_reasoning
from raylrl.tasks.learn2ask.settings import Extraction

FIELDS = ("symptom", "symptom nature", "symptom location", "symptom severity", "symptom trigger")


def cuts(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """(context, remaining chat) after each run of the patient's messages."""
    for end, message in enumerate(messages, 1):
        if message["role"] == "user" and (end == len(messages) or messages[end]["role"] != "user"):
            yield list(messages[:end]), list(messages[end:])


def later_answers(remaining: Sequence[Message]) -> list[str]:
    return [" ".join(it["content"].split()) for it in remaining if it["role"] == "user" and it["content"].strip()]


async def extract(remaining: Sequence[Message], prompt: str, settings: Extraction, ctx: Context) -> list[str] | None:
    """The facts that the judge model finds. None if it failed, which is not the same as finding none."""
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": quoted(remaining)}]
    for _ in range(settings.attempts):
        try:
            (reply,) = await ctx.model("judge").sample(messages, **settings.sampling.given())
        except ModelFailure as error:  # The client has retried already.
            ctx.count(f"failed because {re.sub(r'[0-9]+ tokens', 'N tokens', str(error))}")
            return None
        if not reply.truncated and (items := parse_items(reply.answer)) is not None:
            return items
    ctx.count("failed because the answer is no list")
    return None


def parse_items(answer: str) -> list[str] | None:
    """A JSON or Python list of "field: value" strings, without those of other fields or unknown values."""
    answer = without_reasoning(answer)
    literal = answer[answer.find("[") : answer.rfind("]") + 1]
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(literal)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [item.strip() for item in items if _is_wanted(item)]
    return None


def _is_wanted(item: str) -> bool:
    field, _, value = (part.strip().lower() for part in item.partition(":"))
    return field in FIELDS and value not in ("", "unknown")

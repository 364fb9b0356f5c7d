"""What all of a judge's verdicts have in common: reasoning that comes first, JSON that may need repair, and a bound."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import json_repair

from raylrl.records import ChatQuery, ChatResult, without_reasoning

FENCE = re.compile(r"\A```(json)?|```\Z")
OBJECT_START = re.compile(r"\{\s*+[\"']")
END_TOKENS = 2
BOUND = re.compile(r"\{0,(\d+)\}")
BRIEF_CHARACTERS = 32


def read_json(text: str) -> Any:
    """The JSON in a model's answer, after any reasoning, repaired if need be. None if there is none.

    Several objects amid prose are merged.
    """
    try:
        return json.loads(FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        pass
    answer = FENCE.sub("", without_reasoning(text).strip()).strip()
    start = None if answer.startswith("[") else OBJECT_START.search(answer)
    try:
        value = json_repair.loads(answer[start.start() if start else 0 :])
    except (ValueError, RecursionError):
        return None
    if start and isinstance(value, list):
        return {key: it for part in value if isinstance(part, dict) for key, it in part.items()}
    return None if value == "" else value


def free_text(characters: str, frame: str, max_tokens: int) -> str:
    """A pattern for reasoning that fits in `max_tokens` beside `frame`, even at one character to a token."""
    return f"{characters}{{0,{max(max_tokens - len(frame) - END_TOKENS, 0)}}}"


def thinking(ending: str, max_tokens: int) -> str:
    """A pattern for reasoning in its tags, which leaves room for `ending`."""
    return "<think>" + free_text(r"[\n -;=-~]", f"<think></think>{ending}", max_tokens) + "</think>"


async def complete_verdicts(query: ChatQuery, ask: Callable[[ChatQuery], Awaitable[ChatResult]]) -> ChatResult:
    """Asks for verdicts with patterns that vLLM compiles in time. `ask` holds its model to the query's pattern.

    A format's pattern bounds the judge's reasoning, and vLLM walks the whole vocabulary for each character of such a
    bound. From about a hundred, that takes longer than it allows. So a judge first reasons without a bound, which also
    makes each token cheaper, and is held to a short one only if it was cut off.
    """
    bound = BOUND.search(query.pattern or "") if query.verdict_format else None
    if bound is None or int(bound[1]) <= BRIEF_CHARACTERS:
        return await ask(query)
    unbounded, brief = (BOUND.sub(it, bound.string) for it in ("*", f"{{0,{BRIEF_CHARACTERS}}}"))
    first = await ask(replace(query, pattern=unbounded))
    whole = [it for it in first.completions if it.finish_reason != "length"]
    if len(whole) == query.n:
        return first
    second = await ask(replace(query, n=query.n - len(whole), pattern=brief))
    return ChatResult(
        completions=whole + second.completions,
        prompt_tokens=first.prompt_tokens + second.prompt_tokens,
        completion_tokens=first.completion_tokens + second.completion_tokens,
        latency_s=first.latency_s + second.latency_s,
        notes=second.notes,
    )

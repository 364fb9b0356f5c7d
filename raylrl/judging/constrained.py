"""Asks for whole verdicts with patterns that vLLM compiles in time.

A form's pattern bounds the judge's reasoning, and vLLM walks the whole vocabulary for each character of such a bound.
From about a hundred, that takes longer than it allows. So a judge first reasons without a bound, which also makes each
token cheaper, and is held to a short one only if it was cut off.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from raylrl.records import Answers, Question

BOUND = re.compile(r"\{0,(\d+)\}")
BRIEF_CHARACTERS = 32


async def whole_verdicts(question: Question, ask: Callable[[Question], Awaitable[Answers]]) -> Answers:
    """`ask` holds its model to the question's pattern."""
    bound = BOUND.search(question.pattern or "") if question.form else None
    if bound is None or int(bound[1]) <= BRIEF_CHARACTERS:
        return await ask(question)
    unbounded, brief = (BOUND.sub(it, bound.string) for it in ("*", f"{{0,{BRIEF_CHARACTERS}}}"))
    first = await ask(replace(question, pattern=unbounded))
    whole = [it for it in first.completions if it.finish_reason != "length"]
    if len(whole) == question.n:
        return first
    second = await ask(replace(question, n=question.n - len(whole), pattern=brief))
    return Answers(
        completions=whole + second.completions,
        prompt_tokens=first.prompt_tokens + second.prompt_tokens,
        completion_tokens=first.completion_tokens + second.completion_tokens,
        latency_s=first.latency_s + second.latency_s,
        notes=second.notes,
    )

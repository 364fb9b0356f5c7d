"""Asks for whole verdicts with patterns that vLLM compiles in time.

A pattern that bounds the reasoning's length has a state for each character. With room for a thousand, vLLM takes longer
to compile it than it allows. So a judge first reasons freely, and is held to a short bound only if it was cut off.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from raylrl.records import Answers, Question

BRIEF_TOKENS = 256


async def whole_verdicts(question: Question, ask: Callable[[Question], Awaitable[Answers]]) -> Answers:
    """`ask` holds its model to the question's pattern."""
    if question.form is None or question.sampling.max_tokens <= BRIEF_TOKENS:
        return await ask(question)
    first = await ask(replace(question, pattern=question.form.pattern(None)))
    whole = [it for it in first.completions if it.finish_reason != "length"]
    if len(whole) == question.n:
        return first
    second = await ask(replace(question, n=question.n - len(whole), pattern=question.form.pattern(BRIEF_TOKENS)))
    return Answers(
        completions=whole + second.completions,
        prompt_tokens=first.prompt_tokens + second.prompt_tokens,
        completion_tokens=first.completion_tokens + second.completion_tokens,
        latency_s=first.latency_s + second.latency_s,
        notes=second.notes,
    )

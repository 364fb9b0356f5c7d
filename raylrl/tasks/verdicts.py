"""What all kinds of verdict share. A verdict is a judge's answer: its reasoning, and then its scores or its vote.

If raylrl runs the judge itself, or a vLLM server runs it, the verdict must match a pattern: a regular expression for
constrained decoding. This file builds the part of a pattern that bounds the reasoning's length, asks for verdicts under
such a pattern, and reads the JSON that a model has written.
"""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import json_repair

from raylrl.records import ChatQuery, ChatResult, without_reasoning

CODE_FENCE = re.compile(r"\A```(json)?|```\Z")
OBJECT_START = re.compile(r"\{\s*+[\"']")  # A brace, and then the quote that opens the first key.
LENGTH_BOUND = re.compile(r"\{0,(?P<characters>\d+)\}")  # The "{0,200}" that `free_text_pattern` writes.
THINKING_CHARACTER = r"[\n -;=-~]"  # A line break, or any printable ASCII character but "<".
END_TOKENS = 2  # The room that is left for the tokens with which a model ends its turn.
BRIEF_REASONING_CHARACTERS = 32  # A bound on the reasoning that is short enough for vLLM to compile in time.


def read_json(text: str) -> Any:
    """Returns the JSON in a model's answer, after any reasoning, repaired if need be. Returns None if there is none.

    If several objects stand amid prose, they are merged into one.
    """
    try:
        return json.loads(CODE_FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        pass  # The text is not plain JSON, so it is searched and repaired below.

    answer = without_reasoning(text).strip()
    answer = CODE_FENCE.sub("", answer).strip()
    # An answer that is a list stays whole. In any other, the prose before the first object is dropped.
    first_object = None if answer.startswith("[") else OBJECT_START.search(answer)
    if first_object:
        answer = answer[first_object.start() :]
    try:
        value = json_repair.loads(answer)
    except (ValueError, RecursionError):
        return None

    if first_object and isinstance(value, list):  # json_repair gives a list if it finds several values.
        merged: dict[str, Any] = {}
        for item in value:
            if isinstance(item, dict):
                merged |= item
        return merged
    return None if value == "" else value  # json_repair gives "" if it finds no JSON.


def free_text_pattern(character_class: str, fixed_text: str, max_tokens: int) -> str:
    """Returns a pattern for as much free text as fits in `max_tokens` beside `fixed_text`, such as "[a-z]{0,200}".

    The text fits even if each character takes a token of its own.
    """
    max_characters = max(max_tokens - len(fixed_text) - END_TOKENS, 0)
    return character_class + "{0," + str(max_characters) + "}"


def thinking_pattern(leave_room_for: str, max_tokens: int) -> str:
    """Returns a pattern for reasoning between <think> tags, short enough that `leave_room_for` fits after it."""
    reasoning = free_text_pattern(THINKING_CHARACTER, f"<think></think>{leave_room_for}", max_tokens)
    return f"<think>{reasoning}</think>"


async def ask_for_finished_verdicts(query: ChatQuery, ask: Callable[[ChatQuery], Awaitable[ChatResult]]) -> ChatResult:
    """Returns the answers to `query`, using only patterns that vLLM can compile in time.

    `ask` sends a query to a model, and holds the model to that query's pattern.

    A verdict's pattern bounds the length of the judge's reasoning, and vLLM walks the whole vocabulary for each
    character of such a bound. From about a hundred characters, that takes longer than vLLM allows. So the judge first
    reasons without a bound, which also makes each token cheaper. Only an answer that is cut off is asked for again,
    with a short bound.
    """
    pattern = query.pattern or ""
    # A `verdict_format` is the shape that raylrl requires of a verdict, such as a rubric's JSON object. A query without
    # one has a task's own pattern, which is sent unchanged.
    bound = LENGTH_BOUND.search(pattern) if query.verdict_format else None
    if bound is None or int(bound["characters"]) <= BRIEF_REASONING_CHARACTERS:
        return await ask(query)

    unbounded_pattern = LENGTH_BOUND.sub("*", pattern)
    first_result = await ask(replace(query, pattern=unbounded_pattern))
    finished = [completion for completion in first_result.completions if completion.finish_reason != "length"]
    if len(finished) == query.n:
        return first_result

    brief_pattern = LENGTH_BOUND.sub("{0," + str(BRIEF_REASONING_CHARACTERS) + "}", pattern)
    second_result = await ask(replace(query, n=query.n - len(finished), pattern=brief_pattern))
    return ChatResult(
        completions=finished + second_result.completions,
        prompt_tokens=first_result.prompt_tokens + second_result.prompt_tokens,
        completion_tokens=first_result.completion_tokens + second_result.completion_tokens,
        latency_s=first_result.latency_s + second_result.latency_s,
        notes=second_result.notes,  # These are messages for the user about the judge's server.
    )

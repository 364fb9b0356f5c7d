"""Asks an LLM about a question, and reads its verdict strictly."""

import re
from collections.abc import Sequence

from raylrl.records import Message

SPEAKERS = {"user": "patient", "assistant": "doctor"}
TAGS = ("format_score", "content_score")
REASONING = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
FRAME_CHARACTERS = 96  # A verdict without its reasoning, and the end token.


def as_data(text: str) -> str:
    """On one line and without markup, text can neither forge a turn nor plant a score."""
    return " ".join(text.split()).replace("<", "&lt;")


def judge_prompt(rubric: str, info_truth: str | None, context: Sequence[Message], response: str) -> list[Message]:
    turns = [*context, {"role": "assistant", "content": response}]
    lines = [f"{SPEAKERS[turn['role']]}: {as_data(turn['content'])}" for turn in turns if turn["role"] in SPEAKERS]
    return [
        {"role": "system", "content": f"{rubric}\n\nReference: {as_data(str(info_truth))}"},
        {"role": "user", "content": "\n".join(lines)},
    ]


def verdict_pattern(max_tokens: int) -> str:
    """Every text that matches parses, and fits in `max_tokens` even at one character to a token."""
    reasoning = f"<think>[ -;=-~]{{0,{max(max_tokens - FRAME_CHARACTERS, 0)}}}</think>"
    return reasoning + "".join(rf"\n<{tag}>(0\.0|0\.5|1\.0)</{tag}>" for tag in TAGS)


def parse_verdict(verdict: str) -> dict[str, float]:
    """The scores that are present and within 0 to 1. A tag's last value stands; one quoted in reasoning does not."""
    # Some chat templates open the reasoning themselves, so only its end is in the verdict.
    answer = REASONING.sub("", verdict).rpartition("</think>")[2]
    scores = {}
    for tag in TAGS:
        values = re.findall(f"<{tag}>([^<]*)</{tag}>", answer)
        if values and NUMBER.fullmatch(values[-1].strip()) and 0 <= float(values[-1]) <= 1:
            scores[tag] = float(values[-1])
    return scores

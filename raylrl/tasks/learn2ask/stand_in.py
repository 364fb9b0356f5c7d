"""Scores a question without an LLM: content by similarity, and format by counting questions."""

import re

# Cosines of all-MiniLM-L6-v2: an unrelated question lies below the first, and one on target above the second.
UNRELATED, ON_TARGET = 0.15, 0.5


def reference_items(info_truth: str | None) -> list[str]:
    return [item for item in (info_truth or "").split(", ") if item.strip()]


def content_score(similarities: list[float]) -> float:
    best = max(similarities, default=0.0)
    return min(max((best - UNRELATED) / (ON_TARGET - UNRELATED), 0.0), 1.0)


def format_score(response: str) -> float:
    questions = len(re.findall(r"\w[^\w?]*\?", response))
    return {1: 1.0, 2: 0.5}.get(questions, 0.0)

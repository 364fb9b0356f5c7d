r"""Reward functions, as TRL and verl would call them.

raylrl run task=prompts data.train=examples/small_sums.jsonl \
    reward=examples/rewards.py:correct,examples/rewards.py:brief
"""

import re


def correct(completions: list[str], answer: list[str], **columns) -> list[float]:
    """TRL's signature. Any column of the rows, such as `answer`, arrives by its name."""
    return [float(last_number(text) == right) for text, right in zip(completions, answer, strict=True)]


def brief(completion_ids: list[list[int]], **columns) -> list[float]:
    return [-len(ids) / 100 for ids in completion_ids]


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> dict:
    """verl's signature, for rows in its layout."""
    found = last_number(solution_str)
    return {"score": float(found == ground_truth), "has_number": found is not None}


def last_number(text: str) -> str | None:
    return next(reversed(re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))), None)

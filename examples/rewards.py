r"""Reward functions with TRL's signature and with verl's.

raylrl run task=prompts data.train=examples/small_sums.jsonl \
    reward=examples/rewards.py:correct,examples/rewards.py:brief
"""

import re

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def correct(completions: list[str], answer: list[str], **columns) -> list[float]:
    """Gives 1 to each reply whose last number is the row's `answer`, and 0 to the others."""
    return [float(last_number(text) == right) for text, right in zip(completions, answer, strict=True)]


def brief(completion_ids: list[list[int]], **columns) -> list[float]:
    """Takes 0.01 off for each token of a reply."""
    return [-len(token_ids) / 100 for token_ids in completion_ids]


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> dict:
    """Scores one reply as `correct` does, for rows in verl's layout. `has_number` is logged as a metric."""
    number = last_number(solution_str)
    return {"score": float(number == ground_truth), "has_number": number is not None}


def last_number(text: str) -> str | None:
    """Returns the last number in the text, without thousands separators, or None if there is no number."""
    numbers = NUMBER.findall(text.replace(",", ""))
    return numbers[-1] if numbers else None

"""Writes the synthetic rows of task=code, and those of the examples that do sums."""

import itertools
import json
import random
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A name, its parameter, what it returns, and that as Python. {k} varies.
EXERCISES = [
    ("add_{k}", "n", "n plus {k}", "n + {k}"),
    ("times_{k}", "n", "n multiplied by {k}", "n * {k}"),
    ("remainder", "n", "the remainder when n is divided by {k}", "n % {k}"),
    ("at_least", "n", "the larger of n and {k}", "max(n, {k})"),
    ("first_items", "numbers", "a list of the first {k} numbers", "numbers[:{k}]"),
    ("above", "numbers", "a list of the numbers that are greater than {k}", "[n for n in numbers if n > {k}]"),
    ("count_below", "numbers", "how many of the numbers are less than {k}", "sum(n < {k} for n in numbers)"),
    ("shift", "numbers", "a list in which {k} is added to each number", "[n + {k} for n in numbers]"),
    ("repeat", "text", "the text repeated {k} times", "text * {k}"),
    ("last_letters", "text", "the last {k} characters of the text", "text[-{k}:]"),
]
QUESTIONS = {
    "sum": ["What is {} plus {}?", "Add {} and {}.", "Find the sum of {} and {}."],
    "product": ["What is {} times {}?", "Multiply {} by {}.", "Find the product of {} and {}."],
}


def argument(kind, rng):
    if kind == "n":
        return rng.randint(0, 60)
    size = rng.randint(1, 26)
    return rng.choices(range(30), k=size) if kind == "numbers" else "".join(rng.choices("abcdefg", k=size))


def exercises(rng):
    for k in range(2, 22):
        for parts in EXERCISES:
            name, parameter, result, python = (it.format(k=k) for it in parts)
            solution = eval(f"lambda {parameter}: {python}")
            tests = [
                f"assert {name}({it!r}) == {solution(it)!r}" for it in (argument(parameter, rng) for _ in range(4))
            ]
            yield {"prompt": f"Write a Python function {name}({parameter}) that returns {result}.", "tests": tests}


def sums(rng):
    for _ in range(300):
        kind, a, b = rng.choice(list(QUESTIONS)), rng.randint(23, 99), rng.randint(23, 99)
        yield {"prompt": rng.choice(QUESTIONS[kind]).format(a, b), "answer": str(a + b if kind == "sum" else a * b)}


def small_sums(rng):
    """Easy enough that a small model gets some right without a tool, and so has something to learn from."""
    for a, b in itertools.product(range(1, 13), repeat=2):
        yield {"prompt": rng.choice(QUESTIONS["sum"]).format(a, b), "answer": str(a + b)}


FILES = {
    "raylrl/tasks/code/problems.jsonl": exercises,
    "examples/sums.jsonl": sums,
    "examples/small_sums.jsonl": small_sums,
}

if __name__ == "__main__":
    for file, rows in FILES.items():
        (ROOT / file).write_text("".join(json.dumps(it) + "\n" for it in rows(random.Random(0))))

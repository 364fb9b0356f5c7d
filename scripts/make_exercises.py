"""Writes the synthetic rows of task=code, and those of the examples that do sums, to the files in `ROW_MAKERS`."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
VALUES_OF_K = range(2, 22)
TESTS_PER_EXERCISE = 4
SUM_ROWS = 300

# Each exercise has a function's name, its parameter, its result in words, and its result as a Python expression.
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


def random_argument(parameter: str, rng: random.Random) -> int | list[int] | str:
    """Returns a value for the parameter `n`, `numbers` or `text`."""
    if parameter == "n":
        return rng.randint(0, 60)
    length = rng.randint(1, 26)
    if parameter == "numbers":
        return rng.choices(range(30), k=length)
    return "".join(rng.choices("abcdefg", k=length))


def exercises(rng: random.Random) -> Iterator[dict]:
    """Yields each exercise for each value of k, with tests whose expected results come from its solution."""
    for k in VALUES_OF_K:
        for templates in EXERCISES:
            name, parameter, description, expression = [template.format(k=k) for template in templates]
            solution = eval(f"lambda {parameter}: {expression}")
            tests = []
            for _ in range(TESTS_PER_EXERCISE):
                argument = random_argument(parameter, rng)
                tests.append(f"assert {name}({argument!r}) == {solution(argument)!r}")
            prompt = f"Write a Python function {name}({parameter}) that returns {description}."
            yield {"prompt": prompt, "tests": tests}


def sums(rng: random.Random) -> Iterator[dict]:
    """Yields questions for the sum or the product of two numbers of two digits."""
    for _ in range(SUM_ROWS):
        operation = rng.choice(list(QUESTIONS))
        left = rng.randint(23, 99)
        right = rng.randint(23, 99)
        answer = left + right if operation == "sum" else left * right
        yield {"prompt": rng.choice(QUESTIONS[operation]).format(left, right), "answer": str(answer)}


def small_sums(rng: random.Random) -> Iterator[dict]:
    """Yields every sum of two numbers from 1 to 12.

    A small model gets some of these right without a tool, and so has something to learn from.
    """
    for left, right in itertools.product(range(1, 13), repeat=2):
        yield {"prompt": rng.choice(QUESTIONS["sum"]).format(left, right), "answer": str(left + right)}


ROW_MAKERS = {
    "raylrl/tasks/code/problems.jsonl": exercises,
    "examples/sums.jsonl": sums,
    "examples/small_sums.jsonl": small_sums,
}

if __name__ == "__main__":
    for file, make_rows in ROW_MAKERS.items():
        lines = [json.dumps(row) + "\n" for row in make_rows(random.Random(0))]
        (ROOT / file).write_text("".join(lines))

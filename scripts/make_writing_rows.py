"""Writes the synthetic rows that the writing tasks' `cpu` profile trains on. The templates are model-written.

python scripts/make_writing_rows.py posts > raylrl/tasks/writing/posts.jsonl
python scripts/make_writing_rows.py abstracts > raylrl/tasks/writing/abstracts.jsonl
"""

import itertools
import json
import random
import sys
from collections.abc import Iterator

ROWS = 200

# These are the parts of a post.
PEOPLE = ["roommate", "sister", "neighbour", "boss", "cousin", "landlord", "best friend", "coworker"]
TROUBLES = [
    ("borrowed my bike and bent the wheel", "The repair costs 80 dollars"),
    ("plays loud music after midnight", "I have barely slept for a week"),
    ("forgot to feed my cat while I was away", "The vet bill was large"),
    ("keeps eating my lunch", "I now buy a second meal every day"),
    ("told everyone about my new job", "I had wanted to keep it quiet"),
    ("lost the spare key to my flat", "The lock has to be changed"),
    ("cancelled our trip at the last minute", "The tickets cannot be refunded"),
    ("parks across my driveway", "I was late for work twice"),
    ("spilled coffee on my laptop", "My thesis was not backed up"),
    ("still owes me money from last year", "My rent is due on Friday"),
]
QUESTIONS = ["Should I say something?", "How do I bring it up?", "Am I wrong to be angry?", "What would you do?"]

# These are the parts of an abstract.
PROBLEMS = [
    "forecasting river floods",
    "detecting faint galaxies",
    "predicting protein folds",
    "routing city traffic",
    "translating rare languages",
    "finding cracks in bridges",
    "estimating crop yields",
    "tracking ocean plastic",
    "scheduling power grids",
    "dating ancient pottery",
]
OBSTACLES = ["labels are scarce", "measurements are noisy", "simulations are slow", "conditions keep changing"]
METHODS = ["a graph network", "a Bayesian model", "a sparse solver", "an ensemble of trees", "a diffusion model"]
RESULTS = ["halves the error", "runs ten times faster", "needs far less data", "beats five baselines"]


def posts(rng: random.Random) -> Iterator[dict[str, str]]:
    """Yields Reddit posts to summarise, in the layout of the TL;DR data set."""
    combinations = sample_combinations(rng, PEOPLE, TROUBLES, QUESTIONS)
    for number, (person, (trouble, consequence), question) in enumerate(combinations, start=1):
        post = f"My {person} {trouble}. {consequence}. {question}"
        yield {"id": f"post-{number}", "prompt": f"SUBREDDIT: r/advice\n\nPOST: {post}\n\nTL;DR:"}


def abstracts(rng: random.Random) -> Iterator[dict[str, str]]:
    """Yields the abstracts of made-up papers, in the layout of the arXiv data set."""
    combinations = sample_combinations(rng, PROBLEMS, OBSTACLES, METHODS, RESULTS)
    for number, (problem, obstacle, method, result) in enumerate(combinations, start=1):
        text = f"{problem.capitalize()} is hard because {obstacle}. We propose {method} that {result}."
        yield {"article_id": f"abstract-{number}", "abstract_text": text}


def sample_combinations(rng: random.Random, *option_lists: list) -> list[tuple]:
    """Returns `ROWS` different tuples, each of which has one option from each list."""
    all_combinations = list(itertools.product(*option_lists))
    return rng.sample(all_combinations, ROWS)


ROW_MAKERS = {"posts": posts, "abstracts": abstracts}

if __name__ == "__main__":
    make_rows = ROW_MAKERS[sys.argv[1]]
    for row in make_rows(random.Random(0)):
        print(json.dumps(row))

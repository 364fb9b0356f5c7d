"""Writes the synthetic rows that the writing tasks' `cpu` profile trains on. The templates are model-written.

python scripts/make_writing_rows.py posts > raylrl/tasks/writing/posts.jsonl
python scripts/make_writing_rows.py abstracts > raylrl/tasks/writing/abstracts.jsonl
"""

import itertools
import json
import random
import sys

ROWS = 200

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


def posts(rng):
    for number, (person, (trouble, effect), question) in sample(rng, PEOPLE, TROUBLES, QUESTIONS):
        post = f"My {person} {trouble}. {effect}. {question}"
        yield {"id": f"post-{number}", "prompt": f"SUBREDDIT: r/advice\n\nPOST: {post}\n\nTL;DR:"}


def abstracts(rng):
    for number, (problem, obstacle, method, result) in sample(rng, PROBLEMS, OBSTACLES, METHODS, RESULTS):
        text = f"{problem.capitalize()} is hard because {obstacle}. We propose {method} that {result}."
        yield {"article_id": f"abstract-{number}", "abstract_text": text}


def sample(rng, *choices):
    return enumerate(rng.sample(list(itertools.product(*choices)), ROWS), 1)


if __name__ == "__main__":
    for row in {"posts": posts, "abstracts": abstracts}[sys.argv[1]](random.Random(0)):
        print(json.dumps(row))

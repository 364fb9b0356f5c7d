"""Trains on a puzzle of reasoning-gym, which `pip install reasoning-gym` brings.

    raylrl run config=examples/reasoning.yaml

Some of its other puzzles evaluate the answer as code. Score those in the sandbox, from a task of your own.
"""

import reasoning_gym

PUZZLES = reasoning_gym.create_dataset("chain_sum", size=10_000, seed=0, max_terms=2, min_digits=1, max_digits=2)


class Puzzle:
    def reset(self, seed):
        self.entry = PUZZLES[seed]
        return self.entry["question"]

    def step(self, answer):
        return "", PUZZLES.score_answer(answer, self.entry), True

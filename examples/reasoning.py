"""An environment made from one of reasoning-gym's puzzles. It needs `pip install reasoning-gym`.

    raylrl run config=examples/reasoning.yaml

Some of reasoning-gym's other puzzles run the policy's answer as code, and an environment is not confined. For those,
write a task that scores the answer in the sandbox.
"""

import reasoning_gym

PUZZLES = reasoning_gym.create_dataset("chain_sum", size=10_000, seed=0, max_terms=2, min_digits=1, max_digits=2)


class Puzzle:
    def reset(self, seed):
        """Picks the puzzle with this index, and returns its question."""
        self.entry = PUZZLES[seed]
        return self.entry["question"]

    def step(self, answer):
        """Returns (observation, reward, done). A puzzle ends after one answer."""
        reward = PUZZLES.score_answer(answer, self.entry)
        return "", reward, True

"""An environment in Gymnasium's style, in which the policy guesses a number.

raylrl run task=environment environment=examples/guessing.py:Guessing max_turns=3
"""

import random


class Guessing:
    def reset(self, seed):
        """Picks the number, and returns the first observation and an empty info."""
        self.number = random.Random(seed).randint(1, 8)
        return "I am thinking of a number from 1 to 8. Guess it.", {}

    def step(self, action: int):
        """Returns (observation, reward, terminated, truncated, info).

        `action` is annotated as an int, so raylrl passes the last number in the policy's reply.
        """
        is_right = action == self.number
        hint = "Higher." if action < self.number else "Lower."
        return hint, float(is_right), is_right, False, {}

"""raylrl run task=environment environment=examples/guessing.py:Guessing max_turns=3"""

import random


class Guessing:
    """Gymnasium's convention. As `step` asks for an int, it gets the last number in the reply."""

    def reset(self, seed):
        self.number = random.Random(seed).randint(1, 8)
        return "I am thinking of a number from 1 to 8. Guess it.", {}

    def step(self, action: int):
        is_right = action == self.number
        return "Higher." if action < self.number else "Lower.", float(is_right), is_right, False, {}

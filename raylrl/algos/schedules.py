"""Learning-rate schedules."""

import math
from typing import Literal


def learning_rate(
    peak: float, step: int, steps: int, *, schedule: Literal["constant", "linear", "cosine"], ramp_steps: int
) -> float:
    """The rate for `step`, from 1 to `steps`. A decay would reach zero one step after the last, so none is wasted."""
    if step <= ramp_steps:
        return peak * step / ramp_steps
    progress = (step - 1 - ramp_steps) / (steps - ramp_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * factors[schedule]

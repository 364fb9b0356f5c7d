"""What changes from step to step: the learning rate and the KL coefficient."""

import math
from typing import Literal

MAX_KL_ERROR = 0.2


def learning_rate(
    peak: float, step: int, steps: int, *, schedule: Literal["constant", "linear", "cosine"], ramp_steps: int
) -> float:
    """The rate for `step`, from 1 to `steps`. A decay would reach zero one step after the last, so none is wasted."""
    if step <= ramp_steps:
        return peak * step / ramp_steps
    progress = (step - 1 - ramp_steps) / (steps - ramp_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * factors[schedule]


def adapted_kl_coef(coef: float, kl: float, *, target: float, replies: int, horizon: int) -> float:
    """The next step's coefficient, moved so that `kl`, the mean over replies of their sums, nears `target`."""
    error = min(max(kl / target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    return coef * (1 + error * min(replies / horizon, 1))

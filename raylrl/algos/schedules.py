"""The two numbers that change from step to step: the learning rate, and the coefficient of the KL penalty."""

import math
from typing import Literal

MAX_KL_ERROR = 0.2  # The KL's relative distance from its target is clipped to this size.


def learning_rate(
    peak: float, step: int, steps: int, *, schedule: Literal["constant", "linear", "cosine"], ramp_steps: int
) -> float:
    """Returns the learning rate for `step`, which counts from 1 to `steps`.

    The rate rises linearly to `peak` over the first `ramp_steps`, and then follows the schedule. A decay would reach
    zero one step after the last, so that no step is wasted on a rate of zero.
    """
    if step <= ramp_steps:
        return peak * step / ramp_steps
    progress = (step - 1 - ramp_steps) / (steps - ramp_steps)
    share_of_peak = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * share_of_peak[schedule]


def adapted_kl_coef(coef: float, kl: float, *, target: float, replies: int, horizon: int) -> float:
    """Returns the KL coefficient for the next step: higher if `kl` is above `target`, and lower if it is below.

    `kl` is the step's mean over its replies of each reply's summed KL. `replies` is how many the step had.
    For example, a KL that stays 10% above its target raises the coefficient by about 10% over `horizon` replies.
    """
    relative_error = min(max(kl / target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    share_of_horizon = min(replies / horizon, 1)
    return coef * (1 + relative_error * share_of_horizon)

"""metrics.jsonl, as a curve for each figure of each stage."""

import json
import math
from collections import defaultdict
from contextlib import suppress

Curve = tuple[list[int], list[float]]  # Steps, and the figure at each.
Series = dict[str, dict[str, Curve]]  # By stage, then by figure.
STAGES = {"step": "rl", "warmup_step": "warmup", "reward_model_step": "reward_model"}


def read_series(metrics: bytes) -> Series:
    """A line that is cut short or not ours is passed over: the run may be writing."""
    series: Series = {stage: defaultdict(lambda: ([], [])) for stage in STAGES.values()}
    for line in metrics.splitlines():
        with suppress(ValueError, TypeError, AttributeError, StopIteration):
            figures = json.loads(line)
            counter = next(it for it in STAGES if it in figures)
            step = int(figures.pop(counter))
            for name, value in figures.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    steps, values = series[STAGES[counter]][name]
                    steps.append(step)
                    values.append(float(f"{value:.6g}"))
    return {stage: dict(curves) for stage, curves in series.items()}

"""metrics.jsonl as a curve for each metric, and the warnings that a researcher would read from those curves."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from raylrl.store.checkpoints import RL, STEP_KEYS

Curve = tuple[list[int], list[float]]  # Steps, and the metric at each.
Series = dict[str, dict[str, Curve]]  # By stage, then by metric.
SECTIONS = {key: "rl" if stage == RL else stage for stage, key in STEP_KEYS.items()}  # By the key of a line.
RECENT_STEPS = 20
# A metric's last name, the recent mean above which it is a concern, and the words for that.
LIMITS = {
    "length_reward_correlation": (
        0.5,
        "Reward follows length for {name}: within groups, their correlation is {value:.2f}. "
        "Check that longer replies are really better.",
    ),
    "truncated": (0.25, "{value:.0%} of the replies of {name} are cut off. Raise its sampling.max_tokens."),
    "flat_groups": (
        0.75,
        "{value:.0%} of the groups of {name} have equal rewards, and teach nothing. The rows are too easy or too hard.",
    ),
    "logprob_gap": (
        0.1,
        "The sampler's log-probs for {name} are {value:.2g} from the learner's. Lower staleness or the learning rate.",
    ),
    "nonfinite_updates": (0, "Some updates of {name} were not finite, and were skipped. Lower the learning rate."),
}
MAX_LOST_SHARE, MIN_ENTROPY_SHARE = 0.05, 0.1


def read_series(content: bytes) -> Series:
    """A line that is cut short or not ours is passed over: the run may be writing."""
    series: Series = {stage: defaultdict(lambda: ([], [])) for stage in SECTIONS.values()}
    for line in content.splitlines():
        with suppress(ValueError, TypeError, AttributeError, StopIteration):
            metrics = json.loads(line)
            counter = next(it for it in SECTIONS if it in metrics)
            step = int(metrics.pop(counter))
            for name, value in metrics.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    steps, values = series[SECTIONS[counter]][name]
                    steps.append(step)
                    values.append(float(f"{value:.6g}"))
    return {stage: dict(curves) for stage, curves in series.items()}


def concerns(curves: dict[str, Curve]) -> Iterator[str]:
    recent = {key: _recent_mean(values) for key, (_, values) in curves.items() if not key.startswith("eval/")}
    for key, value in recent.items():
        name, _, metric = key.partition("/")
        is_policy = f"{name}/reward" in recent
        if is_policy and metric in LIMITS and value > LIMITS[metric][0]:
            yield LIMITS[metric][1].format(name=name, value=value)
        if metric == "entropy_sampled" and value < MIN_ENTROPY_SHARE * (first := curves[key][1][0]):
            yield f"The entropy of {name} has fallen from {first:.2g} to {value:.2g}, so it hardly explores."
        if metric == "failures" and value > MAX_LOST_SHARE * recent.get(f"{name}/calls", 0):
            yield f"{name} fails {value:.1f} times in a step, for {recent.get(f'{name}/calls', 0):.0f} answers."
    if (unscored := recent.get("replies/unscored", 0)) > MAX_LOST_SHARE * (total := recent.get("replies/total", 1)):
        yield f"{unscored / total:.0%} of the replies have no reward, and are not trained on."
    yield from _fall(curves)


def _recent_mean(values: list[float]) -> float:
    """Leaves out the first half of a short run, so that a fault which training has cured raises no concern."""
    return fmean(values[len(values) // 2 :][-RECENT_STEPS:])


def _fall(curves: dict[str, Curve]) -> Iterator[str]:
    steps, rewards = curves.get("eval/reward", ([], []))
    errors = curves.get("eval/reward_stderr", ([], []))[1]
    if errors and (best := max(rewards, default=0)) - rewards[-1] > 2 * max(errors):
        yield (
            f"Held-out reward has fallen to {rewards[-1]:.3g}, from {best:.3g} at step {steps[rewards.index(best)]}. "
            "raylrl export RUN_DIR step=best gives the best checkpoint."
        )

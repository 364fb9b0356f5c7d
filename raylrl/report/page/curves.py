"""Reads a run's metrics.jsonl as a curve for each metric, and finds the warning signs in those curves.

A run has stages, each with its own count of steps: the supervised "warm-up", a reward model's training, and the main
stage, which is shown as "rl" even under SFT or DPO. A "concern" is a sentence that warns the user of a sign of trouble.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from raylrl.store.checkpoints import MAIN_STAGE, STEP_KEY_BY_STAGE

Curve = tuple[list[int], list[float]]  # The steps, and the metric's value at each.
CurvesByStage = dict[str, dict[str, Curve]]  # By stage, and then by the metric's name.

# Each line of metrics.jsonl has one key that counts the steps of its stage, such as "warmup_step". This maps that key
# to the name under which the stage is shown: "warmup", "reward_model" or "rl".
STAGE_BY_STEP_KEY = {step_key: "rl" if stage == MAIN_STAGE else stage for stage, step_key in STEP_KEY_BY_STAGE.items()}

RECENT_STEPS = 20
MAX_FAILED_SHARE = 0.05  # The share of a judge's calls that may fail, and of replies that may go unscored.
MIN_ENTROPY_SHARE = 0.1  # The share of its first entropy that a policy should keep.


class MetricLimit(NamedTuple):
    threshold: float
    """A recent mean above this value is a concern."""
    warning: str
    """The sentence for the user, in which {name} is the policy and {value} the recent mean."""


# The limits on a policy's metrics, by the metric's name without the policy's.
POLICY_LIMITS = {
    "length_reward_correlation": MetricLimit(
        0.5,
        "Reward follows length for {name}: within groups, their correlation is {value:.2f}. "
        "Check that longer replies are really better.",
    ),
    "truncated": MetricLimit(
        0.25, "In recent steps, {value:.0%} of the replies of {name} were cut off. Raise its sampling.max_tokens."
    ),
    "flat_groups": MetricLimit(
        0.75,
        "In recent steps, {value:.0%} of the groups of {name} had equal rewards, and taught nothing. Read some replies "
        "to see whether the reward is wrong, the rows are too easy or too hard, or the replies are identical.",
    ),
    "logprob_gap": MetricLimit(
        0.1,
        "The sampler's log-probs for {name} are {value:.2g} from the learner's. Lower staleness or the learning rate.",
    ),
    "nonfinite_updates": MetricLimit(
        0, "Some updates of {name} were not finite, and were skipped. Lower the learning rate."
    ),
}


def step_key_of(metrics: Mapping[str, Any]) -> str | None:
    """Returns the key that holds the step in a line of metrics.jsonl, or None if raylrl did not write that line."""
    for step_key in STAGE_BY_STEP_KEY:
        if step_key in metrics:
            return step_key
    return None


def _empty_curve() -> Curve:
    return [], []


def read_curves_by_stage(content: bytes) -> CurvesByStage:
    """Returns the curves in the content of a metrics.jsonl, with their finite values rounded to six digits.

    A line that raylrl did not write is skipped. So is a line that is cut short, as the run may be writing it.
    """
    series: CurvesByStage = {stage: defaultdict(_empty_curve) for stage in STAGE_BY_STEP_KEY.values()}
    for line in content.splitlines():
        with suppress(ValueError, TypeError, AttributeError):  # The line is not JSON, or not an object with a step.
            metrics = json.loads(line)
            step_key = step_key_of(metrics)
            if step_key is None:
                continue
            step = int(metrics.pop(step_key))
            curves = series[STAGE_BY_STEP_KEY[step_key]]
            for name, value in metrics.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    steps, values = curves[name]
                    steps.append(step)
                    values.append(float(f"{value:.6g}"))
    return {stage: dict(curves) for stage, curves in series.items()}


def describe_concerns(curves: dict[str, Curve]) -> Iterator[str]:
    """Yields a sentence for each warning sign in the curves of the RL stage."""
    recent_means = {}
    for key, (_, values) in curves.items():
        if not key.startswith("eval/"):
            recent_means[key] = _recent_mean(values)

    for key, recent_mean in recent_means.items():
        model, _, metric = key.partition("/")
        is_policy = f"{model}/reward" in recent_means  # Only a model that is trained has rewards.
        if is_policy and metric in POLICY_LIMITS:
            limit = POLICY_LIMITS[metric]
            if recent_mean > limit.threshold:
                yield limit.warning.format(name=model, value=recent_mean)
        if metric == "entropy_sampled":  # This is the mean negative log-prob of the sampled tokens.
            _, entropies = curves[key]
            first_entropy = entropies[0]
            if recent_mean < MIN_ENTROPY_SHARE * first_entropy:
                yield (
                    f"The entropy of {model} has fallen from {first_entropy:.2g} to {recent_mean:.2g}, "
                    "so it hardly explores."
                )
        if metric == "failures":  # This counts the failed calls of a judge, or of another model that is not trained.
            calls = recent_means.get(f"{model}/calls", 0)  # Each answer counts as one call.
            if recent_mean > MAX_FAILED_SHARE * calls:
                yield f"{model} fails {recent_mean:.1f} times in a step, for {calls:.0f} answers."

    unscored_replies = recent_means.get("replies/unscored", 0)
    total_replies = recent_means.get("replies/total", 1)
    if unscored_replies > MAX_FAILED_SHARE * total_replies:
        yield f"{unscored_replies / total_replies:.0%} of the replies have no reward, and are not trained on."

    warning = _held_out_reward_warning(curves)
    if warning:
        yield warning


def _recent_mean(values: list[float]) -> float:
    """Returns the mean of the last `RECENT_STEPS` values.

    The first half of a short run is left out, so that a fault which training has cured raises no concern.
    """
    second_half = values[len(values) // 2 :]
    return fmean(second_half[-RECENT_STEPS:])


def _held_out_reward_warning(curves: dict[str, Curve]) -> str | None:
    """Returns a warning if the last held-out reward is below the best by more than twice the largest standard error."""
    steps, rewards = curves.get("eval/reward", _empty_curve())
    _, standard_errors = curves.get("eval/reward_stderr", _empty_curve())
    if not standard_errors:
        return None
    best_reward = max(rewards, default=0)
    last_reward = rewards[-1]
    if best_reward - last_reward <= 2 * max(standard_errors):
        return None
    best_step = steps[rewards.index(best_reward)]
    return (
        f"Held-out reward has fallen to {last_reward:.3g}, from {best_reward:.3g} at step {best_step}. "
        "raylrl export RUN_DIR step=best gives the best checkpoint."
    )

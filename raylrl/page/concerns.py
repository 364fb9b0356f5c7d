"""What a researcher would be warned of on reading a run's curves, in plain words."""

from collections.abc import Iterator
from statistics import fmean

from raylrl.page.series import Curve

RECENT_STEPS = 20
# A figure's last name, the recent mean above which it is a concern, and the words for that.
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


def concerns(curves: dict[str, Curve]) -> Iterator[str]:
    recent = {key: _recent_mean(values) for key, (_, values) in curves.items() if not key.startswith("eval/")}
    for key, value in recent.items():
        name, _, figure = key.partition("/")
        is_policy = f"{name}/reward" in recent
        if is_policy and figure in LIMITS and value > LIMITS[figure][0]:
            yield LIMITS[figure][1].format(name=name, value=value)
        if figure == "entropy_sampled" and value < MIN_ENTROPY_SHARE * (first := curves[key][1][0]):
            yield f"The entropy of {name} has fallen from {first:.2g} to {value:.2g}, so it hardly explores."
        if figure == "failures" and value > MAX_LOST_SHARE * recent.get(f"{name}/calls", 0):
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

"""`raylrl compare A B`: tells whether one run or evaluation did better than another, and on which rows.

The two sides are paired row by row, on the rows that both evaluated. A *sample* is one line of an evaluation's sample
file, and describes one reply. A *set* is a named source of rows: "math" for `data.eval.math`. A row's *identity* is a
digest of what the row asks, which by default is the prompt that the task makes from it. The identity survives
reformatting or moving the row. A row's *hash* is a digest of all of its columns. A `Row` is any dictionary of JSON
values, so a sample has that type too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any, NamedTuple

from raylrl.commands.sampled_rows import first_prompt_of_sample
from raylrl.config.data import name_of_source
from raylrl.console import one_line_preview, print_results
from raylrl.data.identity import identity_of
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.store.changes import changed_settings
from raylrl.store.saved_run import SavedRun, parse_run_and_step

MAX_ROWS_SHOWN = 5
SETTINGS_THAT_ALWAYS_DIFFER = ("output", "verdicts")  # The run's folder, and its cache of a judge's verdicts.
EXACT_T_QUANTILES = {1: 12.706, 2: 4.303}
"""The 97.5% point of Student's t, for the degrees of freedom at which the series in `_t_quantile` is inaccurate."""

RowKey = Callable[[Row], object]
"""A function that takes a sample, and returns a value by which to recognise the row that the sample answers."""


class Difference(NamedTuple):
    """The mean rewards of A and of B on the same rows, and the 95% confidence interval of B's minus A's."""

    rows: int
    a: float
    b: float
    low: float | None
    """The interval's lower end. Both ends are None if there is only one row."""
    high: float | None

    @staticmethod
    def of(rows: Sequence[Row]) -> "Difference":
        """Returns the difference over `rows`, each of which has a mean reward `a` and a mean reward `b`."""
        count = len(rows)
        mean_a = fmean(row["a"] for row in rows)
        mean_b = fmean(row["b"] for row in rows)
        if count < 2:
            return Difference(count, mean_a, mean_b, low=None, high=None)
        spread = stdev(row["b"] - row["a"] for row in rows)
        margin = _t_quantile(degrees_of_freedom=count - 1) * spread / math.sqrt(count)
        gain = mean_b - mean_a
        return Difference(count, mean_a, mean_b, low=gain - margin, high=gain + margin)

    def __str__(self) -> str:
        if self.low == 0 and self.high == 0:
            return f"{self.a:.4g} on {self.rows} rows, none of which changed"
        text = f"{self.a:.4g} -> {self.b:.4g} on {self.rows} rows: {self.b - self.a:+.3g}"
        if self.low is not None:
            text += f", 95% interval {self.low:+.3g} to {self.high:+.3g}"
        return text


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `raylrl.compare` returns. In each tuple, A's value comes first. Its `repr` is what the command prints."""

    names: tuple[str, str]
    reward: Difference
    by_set: dict[str, Difference]
    passes: dict[str, tuple[float, float]]
    """Each pass@K metric that both sides have. Each side's value is over all of its own rows, paired or not."""
    settings: dict[str, tuple[Any, Any]]
    """The settings that differ."""
    rows: list[Row]
    """The paired rows, with the largest change first. Each has `row_id`, `set`, the mean rewards `a` and `b`, and one
    reply from each side in `text_a` and `text_b`."""

    def __repr__(self) -> str:
        name_a, name_b = self.names
        lines = [f"A: {name_a}", f"B: {name_b}", f"Reward {self.reward}"]
        for set_name, difference in self.by_set.items():
            lines.append(f"  {set_name} {difference}")
        for metric, (value_a, value_b) in self.passes.items():
            lines.append(f"{metric} {value_a:.4g} -> {value_b:.4g}")

        lines.append("Settings that differ:" if self.settings else "Their settings are the same.")
        for key, (setting_a, setting_b) in self.settings.items():
            lines.append(f"  {key}: {one_line_preview(str(setting_a))} -> {one_line_preview(str(setting_b))}")

        changed_rows = [row for row in self.rows[:MAX_ROWS_SHOWN] if row["a"] != row["b"]]
        if changed_rows:
            lines.append("Rows that changed most:")
        for row in changed_rows:
            lines.append(f"  {row['row_id']}: {row['a']:.4g} -> {row['b']:.4g}")
            lines.append(f"    A: {one_line_preview(row['text_a'])}")
            lines.append(f"    B: {one_line_preview(row['text_b'])}")
        return "\n".join(lines)


class Evaluation(NamedTuple):
    """One side of a comparison."""

    run: SavedRun
    step: int
    samples: list[Row]

    def __str__(self) -> str:
        return f"{self.run.path} at step {self.step}"


def main(words: Sequence[str]) -> None:
    """Prints the comparison of the two runs or evaluations that `words` name."""
    if len(words) != 2:
        raise UsageError("Name two runs or evaluations: raylrl compare A B. RUN@STEP names an earlier evaluation.")
    comparison = compare(words[0], words[1])
    print_results([repr(comparison)])


def compare(a: str | Path | SavedRun, b: str | Path | SavedRun) -> Comparison:
    """Returns a comparison of the last evaluations of `a` and of `b`. RUN@STEP names an earlier evaluation."""
    evaluation_a = _read_evaluation(a)
    evaluation_b = _read_evaluation(b)
    rows = _pair_rows(evaluation_a.samples, evaluation_b.samples)
    if not rows:
        raise UsageError(f"{a} and {b} have no scored row in common. Evaluate both on one data.eval.")
    return Comparison(
        names=(str(evaluation_a), str(evaluation_b)),
        reward=Difference.of(rows),
        by_set=_differences_by_set(rows),
        passes=_common_pass_rates(evaluation_a, evaluation_b),
        settings=_differing_settings(evaluation_a.run, evaluation_b.run),
        rows=sorted(rows, key=lambda row: -abs(row["b"] - row["a"])),
    )


def _read_evaluation(place: str | Path | SavedRun) -> Evaluation:
    path, asked_step = parse_run_and_step(str(place))
    run = SavedRun.open(path)
    steps = run.sampled_steps("eval/")  # These are the steps that have a sample file in that subfolder.
    if not steps:
        raise UsageError(f"{path} holds no evaluation's samples. `raylrl eval output=FOLDER` makes some.")

    step_names = [str(step) for step in steps]
    if asked_step is None or asked_step == "last":
        step = steps[-1]
    elif asked_step in step_names:
        step = int(asked_step)
    else:
        raise UsageError(f"{path} was not evaluated at step {asked_step}. Choose from: {', '.join(step_names)}.")
    return Evaluation(run, step, run.samples_at(step, "eval/"))


def _differences_by_set(rows: list[Row]) -> dict[str, Difference]:
    """Returns the difference within each set that has a name, in the order of the names."""
    rows_by_set = defaultdict(list)
    for row in rows:
        if row["set"]:
            rows_by_set[row["set"]].append(row)
    return {set_name: Difference.of(rows_by_set[set_name]) for set_name in sorted(rows_by_set)}


def _common_pass_rates(evaluation_a: Evaluation, evaluation_b: Evaluation) -> dict[str, tuple[float, float]]:
    rates_a = _pass_rates(evaluation_a)
    rates_b = _pass_rates(evaluation_b)
    return {name: (rates_a[name], rates_b[name]) for name in rates_a if name in rates_b}


def _pass_rates(evaluation: Evaluation) -> dict[str, float]:
    """Returns each pass@K metric that was logged at the evaluation's step."""
    rates = {}
    for metrics in evaluation.run.metrics:
        if metrics.get("step") != evaluation.step:
            continue
        for name, value in metrics.items():
            if "pass@" in name:
                rates[name] = value
    return rates


def _differing_settings(run_a: SavedRun, run_b: SavedRun) -> dict[str, tuple[Any, Any]]:
    values_by_key = {}
    for key, value_a, value_b in changed_settings(run_a.settings, run_b.settings):
        if key not in SETTINGS_THAT_ALWAYS_DIFFER:
            values_by_key[key] = (value_a, value_b)
    return values_by_key


def _pair_rows(samples_a: list[Row], samples_b: list[Row]) -> list[Row]:
    """Returns an entry of `Comparison.rows` for each row that has a scored sample on both sides.

    Rows are paired by identity. If a side has no identities, as in an older run, they are paired in whichever way
    pairs the most.
    """
    all_samples = samples_a + samples_b
    if all(sample.get("identity") for sample in all_samples):
        paired_by_identity = _pair_by(itemgetter("identity"), samples_a, samples_b)
        if paired_by_identity:
            return paired_by_identity
        # A task that words its prompts differently on the two sides gives the same rows other identities.
        return _pair_by(itemgetter("row_hash"), samples_a, samples_b)

    has_hashes = all("row_hash" in sample for sample in all_samples)  # Release 0.1.0 stored only ids.
    row_key: RowKey = itemgetter("row_hash") if has_hashes else _id_and_last_request
    paired_by_row = _pair_by(row_key, samples_a, samples_b)
    # In a task with several agents, each gets its own prompt from the same row, and pairing by prompt counts that row
    # once for each agent. So pairing by prompt is used only if it pairs more distinct rows.
    paired_by_prompt = _pair_by(_identity_of_prompt, samples_a, samples_b)
    distinct_rows = {(row["set"], row["row_id"]) for row in paired_by_prompt}
    return paired_by_prompt if len(distinct_rows) > len(paired_by_row) else paired_by_row


def _id_and_last_request(sample: Row) -> object:
    """Returns the row's id and its prompt's last user message. An id alone may be just a line number."""
    requests = [message["content"] for message in first_prompt_of_sample(sample) if message["role"] == "user"]
    return (sample["row_id"], *requests[-1:])


def _identity_of_prompt(sample: Row) -> object:
    """Returns a digest of the sample's prompt. A sample with no prompt gets a key that equals no other."""
    prompt = first_prompt_of_sample(sample)
    return identity_of(prompt) if prompt else object()


def _pair_by(row_key: RowKey, samples_a: list[Row], samples_b: list[Row]) -> list[Row]:
    """Pairs the rows whose keys are equal. If both sides have the same sets, a row is paired only within its set."""
    sets_a = {_set_of(sample) for sample in samples_a}
    sets_b = {_set_of(sample) for sample in samples_b}
    groups_a = _scored_samples_by_row(samples_a, row_key, within_sets=sets_a == sets_b)
    groups_b = _scored_samples_by_row(samples_b, row_key, within_sets=sets_a == sets_b)
    return [_paired_row(groups_a[key], groups_b[key]) for key in groups_a if key in groups_b]


def _scored_samples_by_row(
    samples: list[Row], row_key: RowKey, within_sets: bool
) -> dict[tuple[str, object], list[Row]]:
    """Returns the samples that have a reward, grouped by their set's name (or "") and their row's key."""
    groups = defaultdict(list)
    for sample in samples:
        if sample["reward"] is not None:
            set_name = _set_of(sample) if within_sets else ""
            groups[set_name, row_key(sample)].append(sample)
    return groups


def _paired_row(group_a: list[Row], group_b: list[Row]) -> Row:
    """Returns the entry of `Comparison.rows` for one row, from each side's samples of that row."""
    return {
        "row_id": group_a[0]["row_id"],
        "set": _set_of(group_a[0]),
        "a": fmean(sample["reward"] for sample in group_a),
        "b": fmean(sample["reward"] for sample in group_b),
        "text_a": group_a[0]["text"],
        "text_b": group_b[0]["text"],
    }


def _set_of(sample: Row) -> str:
    """Returns the name of the sample's set, which is empty if its source has no name."""
    return name_of_source(sample.get("source", ""))


def _t_quantile(degrees_of_freedom: int) -> float:
    """Returns the 97.5% point of Student's t distribution.

    From 3 degrees of freedom on, the Cornish-Fisher series in 1 / degrees_of_freedom is within 1% of it.
    """
    if degrees_of_freedom in EXACT_T_QUANTILES:
        return EXACT_T_QUANTILES[degrees_of_freedom]
    z = NormalDist().inv_cdf(0.975)
    coefficients = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return sum(coefficient / degrees_of_freedom**power for power, coefficient in enumerate(coefficients))

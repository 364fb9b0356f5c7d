"""`raylrl compare A B`: two runs or evaluations, paired on the rows that both evaluated."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any, NamedTuple

from raylrl.commands.sampled_rows import first_prompt
from raylrl.config.data import name_of_source
from raylrl.console import one_line, print_results
from raylrl.data.identity import identity_of
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.store.changes import differences
from raylrl.store.saved_run import SavedRun, run_and_step

MOST_SHOWN = 5
ALWAYS_DIFFER = ("output", "verdicts")


class Difference(NamedTuple):
    """Of the rows' mean rewards: B less A."""

    rows: int
    a: float
    b: float
    low: float | None
    """With `high`, its 95% interval."""
    high: float | None

    @staticmethod
    def of(rows: Sequence[Row]) -> "Difference":
        a, b, count = fmean(it["a"] for it in rows), fmean(it["b"] for it in rows), len(rows)
        if count < 2:
            return Difference(count, a, b, None, None)
        margin = _student(count - 1) * stdev(it["b"] - it["a"] for it in rows) / math.sqrt(count)
        return Difference(count, a, b, b - a - margin, b - a + margin)

    def __str__(self) -> str:
        interval = "" if self.low is None else f", 95% interval {self.low:+.3g} to {self.high:+.3g}"
        if self.low == self.high == 0:
            return f"{self.a:.4g} on {self.rows} rows, none of which changed"
        return f"{self.a:.4g} -> {self.b:.4g} on {self.rows} rows: {self.b - self.a:+.3g}{interval}"


@dataclass(frozen=True, repr=False)
class Comparison:
    names: tuple[str, str]
    reward: Difference
    by_set: dict[str, Difference]
    passes: dict[str, tuple[float, float]]
    """Each pass@K that both have, over each one's own rows."""
    settings: dict[str, tuple[Any, Any]]
    """Those that differ."""
    rows: list[Row]
    """Each has `row_id`, `set`, the mean rewards `a` and `b`, and a reply of each. The largest change is first."""

    def __repr__(self) -> str:
        lines = [f"A: {self.names[0]}", f"B: {self.names[1]}", f"Reward {self.reward}"]
        lines += [f"  {name} {it}" for name, it in self.by_set.items()]
        lines += [f"{name} {a:.4g} -> {b:.4g}" for name, (a, b) in self.passes.items()]
        lines += ["Settings that differ:" if self.settings else "Their settings are the same."]
        lines += [f"  {key}: {one_line(str(a))} -> {one_line(str(b))}" for key, (a, b) in self.settings.items()]
        changed = [it for it in self.rows[:MOST_SHOWN] if it["a"] != it["b"]]
        lines += ["Rows that changed most:"] * bool(changed)
        for row in changed:
            lines += [f"  {row['row_id']}: {row['a']:.4g} -> {row['b']:.4g}"]
            lines += [f"    {side.upper()}: {one_line(row[f'text_{side}'])}" for side in "ab"]
        return "\n".join(lines)


def main(words: Sequence[str]) -> None:
    if len(words) != 2:
        raise UsageError("Name two runs or evaluations: raylrl compare A B. RUN@STEP names an earlier evaluation.")
    print_results([repr(compare(*words))])


def compare(a: str | Path | SavedRun, b: str | Path | SavedRun) -> Comparison:
    """The last evaluation of each, or that of RUN@STEP."""
    (run_a, step_a, first), (run_b, step_b, second) = map(_evaluation, (a, b))
    rows = _paired_rows(first, second)
    if not rows:
        raise UsageError(f"{a} and {b} have no scored row in common. Evaluate both on one data.eval.")
    sets = {name: [it for it in rows if it["set"] == name] for name in sorted({it["set"] for it in rows} - {""})}
    passes_a, passes_b = _passes(run_a, step_a), _passes(run_b, step_b)
    return Comparison(
        (f"{run_a.path} at step {step_a}", f"{run_b.path} at step {step_b}"),
        Difference.of(rows),
        {name: Difference.of(it) for name, it in sets.items()},
        {name: (it, passes_b[name]) for name, it in passes_a.items() if name in passes_b},
        {key: (old, new) for key, old, new in differences(run_a.settings, run_b.settings) if key not in ALWAYS_DIFFER},
        sorted(rows, key=lambda it: -abs(it["b"] - it["a"])),
    )


def _evaluation(place: str | Path | SavedRun) -> tuple[SavedRun, int, list[Row]]:
    path, asked = run_and_step(str(place))
    if not (steps := (run := SavedRun.open(path)).sampled_steps("eval/")):
        raise UsageError(f"{path} holds no evaluation's samples. `raylrl eval output=FOLDER` makes some.")
    if asked not in (None, "last", *map(str, steps)):
        raise UsageError(f"{path} was not evaluated at step {asked}. Choose from: {', '.join(map(str, steps))}.")
    step = int(asked) if asked and asked.isdecimal() else steps[-1]
    return run, step, run.samples_at(step, "eval/")


def _passes(run: SavedRun, step: int) -> dict[str, float]:
    return {
        name: it for line in run.metrics if line.get("step") == step for name, it in line.items() if "pass@" in name
    }


def _paired_rows(first: list[Row], second: list[Row]) -> list[Row]:
    """By identity. Where a side has none, or a task now words its prompts otherwise, by whatever pairs the most."""
    sets_a, sets_b = ({name_of_source(line.get("source", "")) for line in side} for side in (first, second))

    def paired_by(key: Callable[[Row], object]) -> list[Row]:
        of_a, of_b = _by_row(first, key, by_set=sets_a == sets_b), _by_row(second, key, by_set=sets_a == sets_b)
        return [_paired(lines, of_b[name]) for name, lines in of_a.items() if name in of_b]

    if all(line.get("identity") for line in first + second):
        return paired_by(itemgetter("identity")) or paired_by(itemgetter("row_hash"))
    has_hashes = all("row_hash" in line for line in first + second)  # 0.1.0 kept only ids.
    by_row = paired_by(itemgetter("row_hash") if has_hashes else _id_and_request)
    # A row may have several prompts, as for several policies, so its prompts serve only where they pair more rows.
    by_prompt = paired_by(_identity_of_prompt)
    return by_prompt if len({(row["set"], row["row_id"]) for row in by_prompt}) > len(by_row) else by_row


def _id_and_request(line: Row) -> object:
    """An id may be only a place in a file, so the last thing that the prompt asks must agree too."""
    requests = [message["content"] for message in first_prompt(line) if message["role"] == "user"]
    return line["row_id"], *requests[-1:]


def _identity_of_prompt(line: Row) -> object:
    """A line with no prompt is like no other."""
    return identity_of(prompt) if (prompt := first_prompt(line)) else object()


def _by_row(lines: list[Row], key: Callable[[Row], object], by_set: bool) -> dict[tuple[str, object], list[Row]]:
    rows = defaultdict(list)
    for line in lines:
        if line["reward"] is not None:
            rows[name_of_source(line.get("source", "")) if by_set else "", key(line)].append(line)
    return rows


def _paired(first: list[Row], second: list[Row]) -> Row:
    place = {"row_id": first[0]["row_id"], "set": name_of_source(first[0].get("source", ""))}
    means = {"a": fmean(it["reward"] for it in first), "b": fmean(it["reward"] for it in second)}
    return place | means | {"text_a": first[0]["text"], "text_b": second[0]["text"]}


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t. From 3 degrees of freedom, Cornish and Fisher's series is within 1% of it."""
    z = NormalDist().inv_cdf(0.975)
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return {1: 12.706, 2: 4.303}.get(freedom) or sum(it / freedom**power for power, it in enumerate(terms))

"""Divides the rows of a run from an earlier release, if other rows of its unchanged files are valid now.

Such a run recorded how many rows were valid, and not which. But it held out the conversations with the lowest ranks,
and a rank does not depend on the other rows. So all that must be found is where in that order it drew the line. Rows
that may have been on either side are neither trained on nor evaluated.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.items import SEEDS
from raylrl.errors import UsageError
from raylrl.rows.division import Division, Part, without_evaluated, without_held_out_questions
from raylrl.rows.earlier_run import EarlierRun, RowName
from raylrl.rows.earlier_split import earlier_identities, earlier_identities_of_skipped, earlier_ranks
from raylrl.rows.sources import Source
from raylrl.tasks.job import Job

NEGLIGIBLE_CHANCE = 1e-9
NEXT_STEP = "Finish it with the release that began it, or fork it with start_from and name new rows in data.eval."


def carried_over(
    job: Job, run: EarlierRun, train: Sequence[Source], sets: Sequence[Source]
) -> tuple[Division, IdentitySet]:
    """The division from now on, and every row that the run may have trained on."""
    if run.rule["fraction"]:
        division, trained_before = _by_ranks(job, run, train)
    else:
        division, trained_before = _by_sets(job, train, sets if job.settings.eval.every else [])
    for part in division.trained:
        if not part:
            raise UsageError(
                f"This run cannot resume: other rows of {part.source.name} are valid than when it began, and it may "
                f"have held out any of them. {NEXT_STEP}"
            )
    evaluated = [_to_evaluate(run, part, trained_before) for part in division.evaluated]
    division = Division(division.trained, evaluated)
    _say_what_changed(run, [*train, *sets], division)
    return division, IdentitySet(part.own_identities for part in trained_before)


def maybe_trained_on(job: Job, run: EarlierRun, train: Sequence[Source]) -> IdentitySet:
    parts = _by_ranks(job, run, train)[1] if run.rule["fraction"] else map(Part.whole, train)
    return IdentitySet(part.own_identities for part in parts)


def _by_sets(job: Job, train: Sequence[Source], sets: Sequence[Source]) -> tuple[Division, list[Part]]:
    """It may have trained on a row that a set has too, as that row of the set may have been skipped."""
    whole = Division([Part.whole(source) for source in train], [Part.whole(source) for source in sets])
    trained = []
    for part in without_evaluated(whole, lambda part: part.identities).trained:
        others = [source for source in sets if source.name != part.source.name]
        no_longer_valid = IdentitySet(earlier_identities_of_skipped(job, source) for source in others)
        if no_longer_valid.values.size:  # What such a row asks was held out all the same.
            part = part.without(no_longer_valid.has(earlier_identities(job, part.source)))
        trained.append(part)
    return Division(trained, whole.evaluated), whole.trained


def _by_ranks(job: Job, run: EarlierRun, train: Sequence[Source]) -> tuple[Division, list[Part]]:
    never_held, maybe_held, never_trained, maybe_trained = [], [], [], []
    for source in train:
        order = _Order(job, run, source, is_only_source=len(train) == 1)
        first_doubtful, first_trained = order.bounds()
        whole = Part.whole(source)
        never_held.append(whole.without(order.positions < first_trained))
        maybe_held.append(whole.without(order.positions >= first_trained))
        never_trained.append(whole.without(order.positions >= first_doubtful))
        maybe_trained.append(whole.without(order.positions < first_doubtful))
    trained = without_held_out_questions(Division(never_held, maybe_held)).trained
    return Division(trained, never_trained), maybe_trained


def _to_evaluate(run: EarlierRun, part: Part, trained_before: Sequence[Part]) -> Part:
    """The very rows that it evaluated, so that its curves go on. Failing that, those with a question that is new."""
    if run.evaluated:
        was_evaluated = np.array([(item.source, item.id) in run.evaluated for item in part.source.items])
        if known := part.without(~was_evaluated):
            return known
    # A set with the very name of a source is meant to have trained rows.
    others = [own for own in trained_before if own.source is part.source or own.source.name != part.source.name]
    new = part.without(IdentitySet(own.own_identities for own in others).has(part.identities))
    # If a few questions come in every conversation, then the conversations are what tells the rows apart.
    return part if run.rule["fraction"] and not new else new


def _say_what_changed(run: EarlierRun, sources: Sequence[Source], division: Division) -> None:
    changes = []
    for source in sources:
        before = run.valid_rows(source)
        if before not in (None, len(source.items)):
            changes.append(f"{source.name} had {before} valid rows, and now has {len(source.items)}")
    used: dict[str, np.ndarray] = {}
    for part in (*division.trained, *division.evaluated):
        used[part.source.key] = part.is_in | used.get(part.source.key, False)
    unused = sum(int((~is_used).sum()) for is_used in used.values())
    say(
        f"An earlier release began this run: {'; '.join(changes) or 'other rows are now valid'}. What it held out "
        f"stays held out, and {unused} rows are neither trained on nor evaluated."
    )


class _Order:
    """One source's conversations, in the order of their ranks."""

    def __init__(self, job: Job, run: EarlierRun, source: Source, *, is_only_source: bool) -> None:
        self._run, self._source, self._fraction = run, source, run.rule["fraction"]
        ranks = np.array(earlier_ranks(job, source, run.rule["seed"]), np.int64)
        self._ranks, self.positions, self._sizes = np.unique(ranks, return_inverse=True, return_counts=True)
        self._most_added, self._most_removed = run.skipped_rows(source), source.skipped
        self._positions_by_name: dict[RowName, list[int]] = defaultdict(list)
        for item, position in zip(source.items, self.positions.tolist(), strict=True):
            self._positions_by_name[item.source, item.id].append(position)
        self._rows_then = run.valid_rows(source)
        self._rows_trained = self._rows_held = None
        if is_only_source and self._rows_then and "rows_train" in run.counts:
            self._rows_trained = run.counts["rows_train"]
            self._rows_held = self._rows_then - self._rows_trained

    def bounds(self) -> tuple[int, int]:
        """The run trained on no conversation before the first position, and held out none from the second one on."""
        evaluated = self._positions_of(self._run.evaluated)
        if self._run.rule["seed"] is None:
            low, high = self._bounds_by_share(evaluated)
        else:
            low, high = self._bounds_by_count()
        if evaluated:  # Several rows may have one id, and any of them may be the one that was sampled.
            low = max(low, 1 + max(map(min, evaluated)))
        if trained := self._positions_of(self._run.trained):
            high = min(high, *map(max, trained))
        if low > high:
            raise UsageError(
                f"This run cannot resume, as its task now groups the rows of {self._source.name} otherwise than its "
                "samples show. Give the task back its conversation_id, or choose another output."
            )
        if evaluated and self._has_evaluated_all(len(evaluated)):
            high = max(low, min(high, 1 + max(map(max, evaluated))))
        return low, high

    def _bounds_by_count(self) -> tuple[int, int]:
        """It held out an exact count. Each row that is valid only now, or only then, moves the line by one at most."""
        fewest = max(len(self._ranks) - self._most_added, 1)
        most = len(self._ranks) + self._most_removed
        fewest_held = min(max(round(self._fraction * fewest), 1), fewest - 1)
        most_held = max(round(self._fraction * most), 1)
        return max(fewest_held - self._most_removed, 0), most_held + self._most_added

    def _bounds_by_share(self, evaluated: list[list[int]]) -> tuple[int, int]:
        """It held out the ranks below a share. But if that left a side empty, it moved one conversation there."""
        low = high = sum(rank < self._fraction * SEEDS * 2**32 for rank in self._ranks.tolist())
        rows_below, rows_above = self._sizes[:low].sum(), self._sizes[low:].sum()
        if self._may_have_been_empty(rows_below, self._fraction, self._rows_held):
            high = max(high, 1 + (max(map(max, evaluated)) if evaluated else self._most_added))
        if self._may_have_been_empty(rows_above, 1 - self._fraction, self._rows_trained):
            low = min(low, max(len(self._ranks) - 1 - self._most_added, 0))
        return low, high

    def _may_have_been_empty(self, rows_now: int, share: float, rows_then: int | None) -> bool:
        """Of one side of the line, which gets `share` of the conversations, and came to have `rows_then` rows."""
        largest = int(self._sizes.max())
        if rows_now > self._most_added or (rows_then or 0) > largest:
            return False
        conversations = math.ceil((self._rows_then or len(self.positions) - self._most_added) / largest)
        return bool((1 - share) ** max(conversations, 0) > NEGLIGIBLE_CHANCE)

    def _has_evaluated_all(self, found: int) -> bool:
        """Whether its samples name every row that it held out. `found` of those that they name are still valid."""
        named = len(self._run.evaluated)
        return self._rows_held is not None and named >= self._rows_held and named - found <= self._most_removed

    def _positions_of(self, names: set[RowName]) -> list[list[int]]:
        return [self._positions_by_name[name] for name in names if name in self._positions_by_name]

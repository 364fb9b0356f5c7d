"""Divides the rows of a run of release 0.1.0, if today's validation accepts different rows of the same files.

Such a run recorded how many rows were valid, and not which. But it held out the conversations with the lowest ranks,
and a rank is a hash that does not depend on the other rows. So all that must be found is where in the order of ranks
the run drew the line. Rows that may have been on either side are neither trained on nor evaluated.

    held out for sure   |   doubtful   |   never held out          (conversations, from the lowest rank up)

A job is a task with its settings, a source is the valid rows of one `data.*` setting, and a part is some of a source's
rows. A `Division` lists the parts that are trained on, and the parts that are evaluated. A *conversation* is a group of
related rows, which are held out together. "Then" is when the earlier release read the files. A row's identity is a
digest of its question, which is what the row asks. The run's *samples* are its files of sampled replies, which show
some of the rows that it trained on and evaluated. They *name* a row by `(item.source, item.id)`: the setting of its
source, and its id.

The run's `rule` gives the `fraction` that it held out. If the rule has a `seed`, the run held out an exact count of
conversations. Otherwise it held out every rank below a threshold.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.split_rule import rank_threshold
from raylrl.errors import UsageError
from raylrl.rows.division import Division, Part, identities_in, without_eval_set_overlap, without_held_out_questions
from raylrl.rows.sources import Source
from raylrl.rows.spelling import prompt_digests, prompt_digests_of_skipped, ranks_by_spelling
from raylrl.rows.upgrade.earlier_run import EarlierRun, RowName
from raylrl.tasks.job import Job

NEGLIGIBLE_CHANCE = 1e-9
"""An event that is less likely than this is taken not to have happened."""


class SafeDivision(NamedTuple):
    """A division in which no row is on another side than it was then."""

    division: Division
    maybe_trained: list[Part]
    """Every row that the run may have trained on."""


class DoubtfulRange(NamedTuple):
    """The positions, in the order of ranks, of the conversations that may have been on either side."""

    start: int
    """The run trained on no conversation before this position."""
    end: int
    """The run held out no conversation from this position on."""


def carry_over_division(
    job: Job, run: EarlierRun, train: Sequence[Source], eval_sets: Sequence[Source]
) -> tuple[Division, IdentitySet]:
    """Returns the division that the run has from now on, and the identity of every row that it may have trained on."""
    if run.rule["fraction"]:
        division, maybe_trained = _divide_by_ranks(job, run, train)
    elif job.settings.eval.every:
        division, maybe_trained = _divide_by_sets(job, train, eval_sets)
    else:
        division, maybe_trained = _divide_by_sets(job, train, eval_sets=[])
    for part in division.trained:
        if len(part) == 0:
            raise UsageError(
                f"This run cannot resume: other rows of {part.source.path} are valid than when it began, and it may "
                "have held out any of them. Finish it with the release that began it, or fork it with start_from and "
                "name new rows in data.eval."
            )
    evaluated = [_rows_to_go_on_evaluating(run, part, maybe_trained) for part in division.evaluated]
    division = Division(division.trained, evaluated)
    _say_what_changed(run, [*train, *eval_sets], division)
    return division, identities_in(maybe_trained)


def identities_maybe_trained_on(job: Job, run: EarlierRun, train: Sequence[Source]) -> IdentitySet:
    """Returns the identity of every row of these sources that the run may have trained on."""
    if run.rule["fraction"]:
        return identities_in(_divide_by_ranks(job, run, train).maybe_trained)
    return identities_in(Part.whole(source) for source in train)


def _divide_by_sets(job: Job, train: Sequence[Source], eval_sets: Sequence[Source]) -> SafeDivision:
    """Returns the division of a run that held out no share of its rows, and may have had the sets of `data.eval`.

    Such a run may have trained on any row, even on one that a set has too, as it may have skipped that row of the set.
    """
    whole = Division.of_whole_sources(train, eval_sets)
    # This drops the trained rows that ask what a row of an evaluation set asks.
    without_overlaps = without_eval_set_overlap(whole, identities_of=lambda part: part.source_identities)
    trained = []
    for part in without_overlaps.trained:
        # An evaluation set's row that is skipped today may have been evaluated then, so its prompt is not trained on.
        other_sets = [eval_set for eval_set in eval_sets if eval_set.path != part.source.path]
        skipped_prompts = IdentitySet(prompt_digests_of_skipped(job, eval_set) for eval_set in other_sets)
        if skipped_prompts.values.size:  # The set is not empty.
            part = part.without(skipped_prompts.has(prompt_digests(job, part.source)))
        trained.append(part)
    return SafeDivision(Division(trained, whole.evaluated), maybe_trained=whole.trained)


def _divide_by_ranks(job: Job, run: EarlierRun, train: Sequence[Source]) -> SafeDivision:
    """Returns the division of a run that held out a share of each source."""
    never_held_out = []
    maybe_held_out = []
    never_trained = []
    maybe_trained = []
    for source in train:
        order = _RankOrder(job, run, source, is_only_source=len(train) == 1)
        doubtful = order.doubtful_positions()
        whole = Part.whole(source)
        never_held_out.append(whole.without(order.position_of_row < doubtful.end))
        maybe_held_out.append(whole.without(order.position_of_row >= doubtful.end))
        never_trained.append(whole.without(order.position_of_row >= doubtful.start))
        maybe_trained.append(whole.without(order.position_of_row < doubtful.start))
    # A row that was never held out is still not trained on if it asks the question of a row that may have been.
    trained = without_held_out_questions(Division(trained=never_held_out, evaluated=maybe_held_out)).trained
    return SafeDivision(Division(trained, evaluated=never_trained), maybe_trained)


def _rows_to_go_on_evaluating(run: EarlierRun, part: Part, maybe_trained: Sequence[Part]) -> Part:
    """Returns the rows of `part` that the run's samples show it to have evaluated, so that its curves go on.

    If the samples show none of them, this returns the rows whose questions the run cannot have trained on.
    """
    if run.evaluated_row_names:
        was_evaluated = np.array([(item.source, item.id) in run.evaluated_row_names for item in part.source.items])
        evaluated_then = part.without(~was_evaluated)
        if len(evaluated_then) > 0:
            return evaluated_then
    parts_to_avoid = []
    for trained_part in maybe_trained:
        # If an evaluation set names the same file as a trained source, the user wants trained rows to be evaluated.
        is_set_of_same_name = trained_part.source is not part.source and trained_part.source.path == part.source.path
        if not is_set_of_same_name:
            parts_to_avoid.append(trained_part)
    unseen = part.without_identities(identities_in(parts_to_avoid))
    # If the same few questions come in every conversation, no question is unseen. The held-out conversations are still
    # not those that were trained on, so they are all evaluated.
    if run.rule["fraction"] and len(unseen) == 0:
        return part
    return unseen


def _say_what_changed(run: EarlierRun, sources: Sequence[Source], division: Division) -> None:
    changes = []
    for source in sources:
        valid_then = run.valid_count_then(source)
        if valid_then is not None and valid_then != len(source.items):
            changes.append(f"{source.path} had {valid_then} valid rows, and now has {len(source.items)}")
    if not changes:
        changes.append("other rows are now valid")
    is_used_by_source: dict[str, np.ndarray] = {}
    for part in (*division.trained, *division.evaluated):
        is_in_earlier_part = is_used_by_source.get(part.source.setting_key, False)
        is_used_by_source[part.source.setting_key] = part.row_mask | is_in_earlier_part
    unused_count = sum(int((~is_used).sum()) for is_used in is_used_by_source.values())
    say(
        f"An earlier release began this run: {'; '.join(changes)}. What it held out stays held out, and "
        f"{unused_count} rows are neither trained on nor evaluated."
    )


class _RankOrder:
    """One source's conversations in the order of their ranks. A position is an index into that order."""

    def __init__(self, job: Job, run: EarlierRun, source: Source, *, is_only_source: bool) -> None:
        self._run = run
        self._source = source
        self._fraction = run.rule["fraction"]
        # These are the ranks that 0.1.0 gave. It compared rows by their exact text, or *spelling*.
        rank_of_row = np.array(ranks_by_spelling(job, source, run.rule["seed"]), np.int64)
        ranks, position_of_row, row_counts = np.unique(rank_of_row, return_inverse=True, return_counts=True)
        self.position_of_row = position_of_row
        """The position of each row's conversation. Shape: [rows]."""
        self._ranks = ranks
        """Each conversation's rank, from the lowest up. Shape: [conversations]."""
        self._row_counts = row_counts
        """How many rows each conversation has. Shape: [conversations]."""

        self._max_added_rows = run.max_skipped_count(source)
        """The most rows that can be valid today and not then."""
        self._max_removed_rows = source.skipped_count
        """The most rows that can have been valid then and not today."""
        self._positions_by_name: dict[RowName, list[int]] = defaultdict(list)
        for item, position in zip(source.items, position_of_row.tolist(), strict=True):
            self._positions_by_name[item.source, item.id].append(position)

        # How many rows were valid, trained on and held out then. Each is None if the run's folder does not tell.
        self._rows_valid_then = run.valid_count_then(source)
        self._rows_trained_then: int | None = None
        self._rows_held_out_then: int | None = None
        if is_only_source and self._rows_valid_then and "rows_train" in run.row_counts:
            self._rows_trained_then = run.row_counts["rows_train"]
            self._rows_held_out_then = self._rows_valid_then - self._rows_trained_then

    def doubtful_positions(self) -> DoubtfulRange:
        """Returns the positions between which the run drew its line: by its rule, and narrowed by its samples."""
        evaluated = self._positions_of(self._run.evaluated_row_names)
        trained = self._positions_of(self._run.trained_row_names)
        if self._run.rule["seed"] is None:
            start, end = self._doubtful_by_threshold(evaluated)
        else:
            start, end = self._doubtful_by_count()
        # An evaluated row lies before the line, and a trained row after it. But several rows may have one id, and any
        # of them may be the row that was sampled. So each id is taken at the position that narrows the range least.
        for positions in evaluated:
            start = max(start, min(positions) + 1)
        for positions in trained:
            end = min(end, max(positions))
        if start > end:
            raise UsageError(
                f"This run cannot resume, as its task now groups the rows of {self._source.path} otherwise than its "
                "samples show. Give the task back its conversation_id, or choose another output."
            )
        if evaluated and self._samples_name_all_held_out(still_valid_count=len(evaluated)):
            # No conversation after the last evaluated one was held out.
            end = max(start, min(end, _highest_position(evaluated) + 1))
        return DoubtfulRange(start, end)

    def _doubtful_by_count(self) -> DoubtfulRange:
        """Returns the doubtful positions of a run that held out an exact count of its conversations.

        Each row that is valid only today, or was valid only then, moves the line by one position at most.
        """
        fewest_conversations = max(len(self._ranks) - self._max_added_rows, 1)
        most_conversations = len(self._ranks) + self._max_removed_rows
        # The rule left at least one conversation on each side.
        fewest_held_out = min(max(round(self._fraction * fewest_conversations), 1), fewest_conversations - 1)
        most_held_out = max(round(self._fraction * most_conversations), 1)
        return DoubtfulRange(
            start=max(fewest_held_out - self._max_removed_rows, 0), end=most_held_out + self._max_added_rows
        )

    def _doubtful_by_threshold(self, evaluated: list[list[int]]) -> DoubtfulRange:
        """Returns the doubtful positions of a run that held out every rank below a threshold.

        The threshold itself leaves no doubt. But if it left one side empty, the run moved a conversation to that side.
        """
        threshold = rank_threshold(self._fraction)
        line = sum(rank < threshold for rank in self._ranks.tolist())  # The first position at or above the threshold.
        rows_below = self._row_counts[:line].sum()
        rows_above = self._row_counts[line:].sum()
        start = line
        end = line
        if self._may_have_been_empty(rows_below, share=self._fraction, rows_then=self._rows_held_out_then):
            # The run then held out its first conversation, before which only rows that are new today can stand.
            last_possible_position = _highest_position(evaluated) if evaluated else self._max_added_rows
            end = max(end, last_possible_position + 1)
        if self._may_have_been_empty(rows_above, share=1 - self._fraction, rows_then=self._rows_trained_then):
            # The run then trained on its last conversation, after which only rows that are new today can stand.
            first_possible_position = max(len(self._ranks) - 1 - self._max_added_rows, 0)
            start = min(start, first_possible_position)
        return DoubtfulRange(start, end)

    def _may_have_been_empty(self, rows_today: int, share: float, rows_then: int | None) -> bool:
        """Returns whether one side of the threshold may have had no conversation then.

        That side gets `share` of all conversations, and has `rows_today` rows. The run ended up with `rows_then` rows
        on that side, if that is known.
        """
        if rows_today > self._max_added_rows:  # Some of those rows were valid then too.
            return False
        largest_conversation = int(self._row_counts.max())
        if rows_then and rows_then > largest_conversation:  # One moved conversation would not give that many.
            return False
        fewest_rows = self._rows_valid_then or (len(self.position_of_row) - self._max_added_rows)
        fewest_conversations = max(math.ceil(fewest_rows / largest_conversation), 0)
        chance_that_all_missed_this_side = (1 - share) ** fewest_conversations
        return bool(chance_that_all_missed_this_side > NEGLIGIBLE_CHANCE)

    def _samples_name_all_held_out(self, still_valid_count: int) -> bool:
        """Returns whether the run's samples name every row that it held out.

        `still_valid_count` is how many of the rows that they name are found among today's valid rows.
        """
        if self._rows_held_out_then is None:
            return False
        named_count = len(self._run.evaluated_row_names)
        missing_count = named_count - still_valid_count
        return named_count >= self._rows_held_out_then and missing_count <= self._max_removed_rows

    def _positions_of(self, names: set[RowName]) -> list[list[int]]:
        """Returns, for each name that a valid row has today, the positions of all the rows with that name."""
        return [self._positions_by_name[name] for name in names if name in self._positions_by_name]


def _highest_position(positions_by_name: list[list[int]]) -> int:
    return max(max(positions) for positions in positions_by_name)

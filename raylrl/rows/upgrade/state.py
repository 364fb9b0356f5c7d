"""Upgrades the state of a run that release 0.1.0 saved, once the run's rows have been read. No file is changed.

A source is the valid rows of one `data.*` setting. A run's layout is a digest of which valid rows it trains on. Its
`split` is a dictionary with the rule by which it holds rows out, and, except in release 0.1.0, with the entry "trained"
for the rows that it trains on. A division says, for each row, whether it is trained on, evaluated, or neither.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from raylrl.data.split_rule import Split
from raylrl.rows.division import RunDivision, train_and_eval_sources
from raylrl.rows.sources import Source
from raylrl.rows.spelling import upgrade_row_hashes
from raylrl.rows.upgrade.carry_over import carry_over_division
from raylrl.rows.upgrade.earlier_run import EARLIER_PREFIX, EarlierRun
from raylrl.rows.upgrade.rules import division_by_earlier_rules
from raylrl.store.checkpoints import RunState
from raylrl.store.run import Run


class UpgradedState(NamedTuple):
    state: RunState
    earlier_counts: dict[str, int]
    """The earlier release's counts of rows, under the names by which run.json keeps them.

    They are written to run.json again whenever it is rewritten. If the run then ends before it saves a checkpoint, the
    next resume needs them to repeat this upgrade.
    """


def upgraded_state(run: Run, sources: Sequence[Source]) -> UpgradedState:
    """Returns the run's state as today's code needs it. A state that has recorded its rows is returned unchanged."""
    state = run.state
    has_recorded_rows = state.split is not None and "trained" in state.split
    # `retired` has hashes of the rows that the policy has solved. Release 0.1.0 hashed a row's exact text, or spelling.
    if state.retired and not has_recorded_rows:
        state = state.replace(retired=upgrade_row_hashes(run.job, sources, state.retired))
    if not state.is_from_earlier_release or not run.last_checkpoint:
        return UpgradedState(state, earlier_counts={})
    earlier_run = EarlierRun(run.output.destination, run.last_checkpoint)
    if _had_other_valid_rows(run, earlier_run, sources):
        state = _with_carried_over_rows(state, run, earlier_run, sources)
    earlier_counts = {EARLIER_PREFIX + name: count for name, count in earlier_run.row_counts.items()}
    return UpgradedState(state, earlier_counts)


def _had_other_valid_rows(run: Run, earlier_run: EarlierRun, sources: Sequence[Source]) -> bool:
    """Returns whether the earlier release took other rows of the run's files to be valid than today's does."""
    for source in sources:
        valid_then = earlier_run.valid_count_then(source)
        if valid_then is not None and valid_then != len(source.items):
            return True
    # `max_skipped_count` is an upper bound on how many of the source's rows the earlier release left out.
    has_skipped_any = any(source.skipped_count or earlier_run.max_skipped_count(source) for source in sources)
    if not has_skipped_any:
        return False
    # The counts are equal, but some rows may have become valid while as many others became invalid. The only sign of
    # that is that none of the earlier release's rules gives the run's layout.
    train, eval_sets = train_and_eval_sources(sources)
    recorded = cast(Split | None, run.state.split)
    return division_by_earlier_rules(run.job, train, eval_sets, run.state.layout, recorded) is None


def _with_carried_over_rows(state: RunState, run: Run, earlier_run: EarlierRun, sources: Sequence[Source]) -> RunState:
    """Returns the state with a record of whether each row is trained on or evaluated.

    The state's count of trained rows is scaled to the number of rows that an epoch has today.
    """
    settings = run.settings
    train, eval_sets = train_and_eval_sources(sources)
    # `trained_before` identifies every row that the run may have trained on so far.
    division, trained_before = carry_over_division(run.job, earlier_run, train, eval_sets)
    rule = Split(
        fraction=earlier_run.rule["fraction"],
        seed=earlier_run.rule["seed"],
        by="spelling",  # A hash of a row's exact text decides whether the row is held out.
        sample_seed=settings.seed,  # This draws the rows to evaluate, if more than `eval.max_rows` are held out.
        carried_over=division.to_record(),
    )
    split = RunDivision(division, rule, trained_before).split_to_store()

    # The run keeps the share of its epochs that it had done, so a finished run stays finished.
    rows_per_epoch = sum(len(part) for part in division.trained)
    rows_per_epoch_then = earlier_run.row_counts.get("rows_train") or rows_per_epoch
    rows_trained = math.ceil(state.rows_trained * rows_per_epoch / rows_per_epoch_then)
    if settings.steps is None:
        rows_in_all_epochs = math.ceil((settings.epochs or 1) * rows_per_epoch)
        rows_trained = min(rows_trained, rows_in_all_epochs)
    return state.replace(layout=division.layout_digest, split=split, rows_trained=rows_trained)

"""Finds the division into training and evaluation rows with which a run of release 0.1.0 began.

A run's layout is a digest of which valid rows it trains on. Each rule that the run may have followed is tried in turn,
until one gives that layout. The run keeps that division for good, so the search is repeated whenever it resumes. A
source is the valid rows of one `data.*` setting, and a job is a task with its settings.

Release 0.1.0 had two builds. Both ranked each conversation by a hash of its exact text (its "spelling"), and held out
the lowest ranks.

A rule is a `Split`. Its "fraction" is the share of the conversations to hold out, and is 0 if the run holds out none.
Its "trained" records the identities (digests of what rows ask) that were trained on. Its "carried_over" records each
row's side outright, for a run whose division no rule gives any more. Its "sample_seed" draws the rows to evaluate if
there are more than `eval.max_rows`.
"""

from collections.abc import Iterator, Sequence

from raylrl.data.identity import IdentitySet
from raylrl.data.split_rule import Split
from raylrl.rows.division import (
    Division,
    RunDivision,
    divide,
    divide_by_rank,
    fraction_to_hold_out,
    without_eval_set_overlap,
    without_held_out_questions,
)
from raylrl.rows.sources import Source
from raylrl.rows.spelling import prompt_digests
from raylrl.tasks.job import Job


def division_by_earlier_rules(
    job: Job, train: Sequence[Source], eval_sets: Sequence[Source], layout: str, recorded: Split | None
) -> RunDivision | None:
    """Returns the division that has the run's `layout`, or None if no rule gives it.

    `recorded` is the rule in the run's checkpoint. It is complete only if a later release has saved the run since.
    """
    if recorded and "trained" in recorded:
        rules = [recorded]
        trained_before = IdentitySet.from_base64(recorded["trained"])
    else:
        rules = _rules_of_both_builds(job, eval_sets)
        trained_before = IdentitySet()
    for rule in rules:
        for division in _possible_divisions(job, train, eval_sets, rule):
            if division.layout_digest == layout:
                return RunDivision.resumed(division, rule, trained_before)
    return None


def _rules_of_both_builds(job: Job, eval_sets: Sequence[Source]) -> list[Split]:
    """Returns the rule that each of the two builds of 0.1.0 followed under the job's settings, the later build's first.

    The later build held out the ranks below a share. The earlier one held out an exact count, in a seeded order.
    """
    seed = job.settings.seed
    fraction = fraction_to_hold_out(job, eval_sets) if job.settings.eval.every else 0.0
    by_share = Split(fraction=fraction, seed=None, by="spelling", sample_seed=seed)
    by_count = Split(fraction=fraction, seed=seed, by="spelling", sample_seed=seed)
    return [by_share, by_count]


def _possible_divisions(
    job: Job, train: Sequence[Source], eval_sets: Sequence[Source], rule: Split
) -> Iterator[Division]:
    """Yields today's division under `rule`, and then the earlier ones, which missed some overlaps between the sides."""
    if "carried_over" in rule:
        recorded_division = Division.from_record(rule["carried_over"], [*train, *eval_sets])
        if recorded_division is not None:
            yield recorded_division
    elif rule["fraction"]:
        by_conversation = divide_by_rank(job, train, rule)
        # Today, a row is not trained on if a held-out conversation asks the same question.
        yield without_held_out_questions(by_conversation)
        yield by_conversation
    else:
        yield divide(job, train, eval_sets, rule)
        with_overlaps = Division.of_whole_sources(train, eval_sets)
        yield with_overlaps
        # 0.1.0 left a row out of training only if an evaluation set had the same prompts, spelled the same.
        yield without_eval_set_overlap(with_overlaps, identities_of=lambda part: prompt_digests(job, part.source))

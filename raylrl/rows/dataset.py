"""The last stage of the row pipeline: a run's rows, split into training and evaluation, and counted into steps.

A source is the valid rows of one `data.*` setting, and a job is a task with its settings. A fork is a run that starts
from the checkpoint of another run, its parent. A run's layout is a digest of which valid rows it trains on. Checkpoints
store the layout, and a run resumes only if its rows give the same layout again. They also store a `Split`, a dictionary
with the rule by which rows are held out, and with the rows that are trained on. A run has recorded its split once it
has started to train.

An item is a valid row together with its id. A division says which rows of each source are trained on and which are
evaluated on, and a part is the rows of one source that are on one of those sides. A run's ancestors are the earlier
runs that trained its starting weights. A `RunDivision` is a division together with its `Split` rule, and with the rows
that the weights have been trained on so far.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from raylrl.config.data import DATA_TRAIN_KEY, name_of_source
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.items import Item
from raylrl.data.order import Mixture
from raylrl.data.split_rule import Split
from raylrl.errors import UsageError
from raylrl.rows.division import (
    Part,
    RunDivision,
    divide,
    fraction_to_hold_out,
    report_left_out,
    rows_to_evaluate,
    train_and_eval_sources,
)
from raylrl.rows.lineage import (
    Ancestor,
    exported_ancestors,
    inherited_split_rule,
    say_if_trained_on,
    without_rows_trained_on,
)
from raylrl.rows.sources import Source
from raylrl.rows.upgrade.rules import division_by_earlier_rules
from raylrl.rows.upgrade.state import upgraded_state
from raylrl.store.checkpoints import MAIN_STAGE, RunState
from raylrl.store.run import Run
from raylrl.store.saved_run import parse_run_and_step
from raylrl.tasks.job import Job

ADVICE_IF_ALL_TRAINED = "Name rows that it has not seen in data.eval, or set eval.every=0."


@dataclass(frozen=True)
class Dataset:
    """The rows that a run trains and evaluates on, and the length of its main stage (RL, or offline SFT or DPO)."""

    train: Sequence[Item]
    eval: Sequence[Item]
    skipped_count: int
    """How many rows of the sources were not valid."""
    rows_to_train: int
    """How many rows the main stage takes, over all epochs."""
    steps: int
    eval_every: int
    layout_digest: str
    """The run's layout."""
    split: Split
    """How `eval` was taken from the rows, and which rows are trained on."""
    earlier_counts: Mapping[str, int] = field(default_factory=dict)
    """The counts of rows that an earlier release recorded for this run, which run.json must go on recording."""

    def row_counts(self) -> dict[str, int]:
        """Returns the counts of rows that run.json records."""
        counts = {"rows_train": len(self.train), "rows_eval": len(self.eval), "rows_skipped": self.skipped_count}
        return counts | dict(self.earlier_counts)

    def is_eval_due(self, step: int) -> bool:
        """Returns whether an evaluation follows this step."""
        if not self.eval:
            return False
        return step % self.eval_every == 0 or step == self.steps

    def is_finished(self, state: RunState) -> bool:
        """Returns whether the run has made its last step and its last evaluation.

        The step alone is not enough, because a run may be stopped during that evaluation, as by its budget.
        """
        if state.stage != MAIN_STAGE or state.step != self.steps:
            return False
        return state.is_evaluated or not self.is_eval_due(state.step)

    def resumed(self, state: RunState, settings: Settings) -> "Dataset":
        """Returns the dataset with its steps counted on from `state`. Raises if the run cannot go on with these rows.

        The count may differ from a new run's. A run that had finished, and is now given more epochs or steps, may have
        made its last step with fewer rows than a full batch.
        """
        if state.has_recorded_split and state.layout != self.layout_digest:
            raise UsageError(
                "This run cannot resume, as other rows are now skipped or held out. Give it back its max_model_len, "
                "its sampling.max_tokens and its task's conversation_id, or choose another output."
            )
        if state.stage != MAIN_STAGE:
            return self
        rows_per_step = settings.batch.prompts
        if settings.steps is None:
            rows_to_train = self.rows_to_train
        else:
            rows_to_train = state.rows_trained + (settings.steps - state.step) * rows_per_step
        steps_left = math.ceil((rows_to_train - state.rows_trained) / rows_per_step)
        is_new_fork = settings.start_from and not state.has_recorded_split
        if is_new_fork and steps_left <= 0:
            raise UsageError(f"This fork begins at step {state.step}, and has none left. Give more steps or epochs.")
        if rows_to_train < state.rows_trained:
            raise UsageError(
                f"These epochs give {rows_to_train} rows, and this run has trained on {state.rows_trained}."
            )
        return replace(self, rows_to_train=rows_to_train, steps=state.step + steps_left)


def build_run_dataset(run: Run, sources: Sequence[Source]) -> Dataset:
    """Returns the dataset of a new, resumed or forked run.

    This also changes `run.state` if release 0.1.0 saved it, or if a fork has other rows than its parent had.
    """
    run.state, earlier_counts = upgraded_state(run, sources)
    recorded = cast(Split | None, run.state.split)
    if run.state.has_recorded_split:
        dataset = build_dataset(run.job, *sources, layout_digest=run.state.layout, recorded=recorded)
    else:
        ancestors = exported_ancestors(run.job)  # These runs exported a model that a policy starts from.
        parent = run.settings.start_from
        if recorded and parent:
            parent_folder, _step = parse_run_and_step(parent)
            ancestors.insert(0, Ancestor(name=parent, split=recorded, folder=parent_folder))
        dataset = build_dataset(run.job, *sources, recorded=recorded, ancestors=ancestors)
    # A fork that trains on other rows than its parent did starts its epochs anew. It then has no use for
    # `earlier_seeds`, the seeds that shuffled the rows which its parent took.
    if run.state.parent_layout and run.state.parent_layout != dataset.layout_digest:
        run.state = run.state.replace(parent_layout="", rows_trained=0, earlier_seeds=[])
    return replace(dataset, earlier_counts=earlier_counts).resumed(run.state, run.settings)


def build_dataset(
    job: Job,
    *sources: Source,
    layout_digest: str = "",
    recorded: Split | None = None,
    ancestors: Sequence[Ancestor] = (),
) -> Dataset:
    """Returns the dataset that these sources give, with its steps counted from the beginning.

    A run that resumes gives its layout as `layout_digest`, and the `Split` in its checkpoint as `recorded`.
    A new fork gives only its parent's `recorded`. `ancestors` are the runs that trained a new run's starting weights.
    """
    settings = job.settings
    train, eval_sets = train_and_eval_sources(sources)
    run_division = None
    if layout_digest:
        run_division = _division_with_layout(job, train, eval_sets, layout_digest, recorded)
    # A resumed run whose rows no longer give its layout also gets a new division, which `Dataset.resumed` then refuses.
    if run_division is None:
        # `sample_seed` draws the rows to evaluate if there are more than `eval.max_rows`. A fork keeps its parent's.
        sample_seed = recorded.get("sample_seed") if recorded else None
        run_division = _new_division(job, train, eval_sets, ancestors, sample_seed)
    division = run_division.division
    # Rows that are on the evaluated side too are not trained on. This says how many, and raises if none is left.
    report_left_out(job, division)

    train_items = _training_items(job, division.trained)
    eval_items: list[Item] = []
    if settings.eval.every:
        eval_items = rows_to_evaluate(job, division.evaluated, seed=run_division.rule.get("sample_seed"))
    skipped_count = sum(source.skipped_count for source in sources)
    say(f"Rows: {len(train_items)} to train on, {len(eval_items)} to evaluate on, {skipped_count} skipped.")

    if settings.steps is None:
        rows_to_train = math.ceil((settings.epochs or 1) * len(train_items))
    else:
        rows_to_train = settings.steps * settings.batch.prompts
    return Dataset(
        train=train_items,
        eval=eval_items,
        skipped_count=skipped_count,
        rows_to_train=rows_to_train,
        steps=math.ceil(rows_to_train / settings.batch.prompts),
        eval_every=settings.eval.every,
        layout_digest=division.layout_digest,
        split=run_division.split_to_store(),
    )


def _new_division(
    job: Job,
    train: Sequence[Source],
    eval_sets: Sequence[Source],
    ancestors: Sequence[Ancestor],
    sample_seed: int | None,
) -> RunDivision:
    """Returns the division of a run that has not trained yet. It holds out no row that an ancestor has trained on."""
    rule = inherited_split_rule(ancestors, fraction_to_hold_out(job, eval_sets))
    rule["sample_seed"] = sample_seed
    division = divide(job, train, eval_sets, rule)
    if eval_sets:
        say_if_trained_on(division.evaluated, ancestors)
    # The fraction is 0 if `data.eval` names the rows to evaluate on, which are the `eval_sets`.
    evaluates_held_out_rows = rule["fraction"] and job.settings.eval.every
    trained_by_ancestors = []
    for ancestor in ancestors:
        trained_identities = ancestor.trained_identities(job, train)  # An identity is a digest of what a row asks.
        if trained_identities is not None:
            trained_by_ancestors.append(trained_identities.values)
        if not evaluates_held_out_rows:
            continue
        if trained_identities is None:
            say(f"{ancestor.name} has no record of the rows that it was trained on. They may be among those held out.")
        else:
            unseen_parts = without_rows_trained_on(
                division.evaluated, trained_identities, ancestor.name, ADVICE_IF_ALL_TRAINED
            )
            division = replace(division, evaluated=unseen_parts)
    return RunDivision(division, rule, trained_before=IdentitySet(trained_by_ancestors))


def _division_with_layout(
    job: Job, train: Sequence[Source], eval_sets: Sequence[Source], layout: str, recorded: Split | None
) -> RunDivision | None:
    """Returns the division with which a resumed run began, or None if its rows no longer give its `layout`."""
    # The present release splits rows by their identities, and records the trained rows. Release 0.1.0 did neither.
    if recorded and recorded.get("by") == "identity" and "trained" in recorded:
        division = divide(job, train, eval_sets, recorded)
        if division.layout_digest == layout:
            return RunDivision.resumed(division, recorded, IdentitySet.from_base64(recorded["trained"]))
    return division_by_earlier_rules(job, train, eval_sets, layout, recorded)


def _training_items(job: Job, parts: Sequence[Part]) -> Sequence[Item]:
    """Returns the rows to train on. Named sources become a mixture, whose shares are told to the user.

    If no source has a `weight`, each is weighted by its size. Otherwise a source without a weight has the weight 1.
    """
    items_by_key = {part.source.setting_key: part.items for part in parts}
    if DATA_TRAIN_KEY in items_by_key:  # data.train is a single source with no name.
        return items_by_key[DATA_TRAIN_KEY]
    source_settings = job.settings.data.sources(DATA_TRAIN_KEY)
    has_any_weight = any(source.weight for source in source_settings.values())
    weights: dict[str, float] = {}
    for key, source in source_settings.items():
        if source.weight:
            weights[key] = source.weight
        elif has_any_weight:
            weights[key] = 1
        else:
            weights[key] = len(items_by_key[key])
    total_weight = sum(weights.values())
    shares = []
    for key, weight in weights.items():
        shares.append(f"{weight / total_weight:.0%} {name_of_source(key)} ({len(items_by_key[key])} rows)")
    say(f"Each step takes {', '.join(shares)}.")
    return Mixture(items_by_key, weights)

"""A run's rows: split into those to train on and those to evaluate on, and counted into steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from raylrl.config.data import EVAL, TRAIN, DataSettings, name_of_source
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.items import Item, Mixture, Split, Subset
from raylrl.errors import UsageError
from raylrl.rows.carry_over import carried_over
from raylrl.rows.division import (
    Division,
    Part,
    held_out,
    report_left_out,
    rows_to_evaluate,
    without_evaluated,
    without_held_out_questions,
)
from raylrl.rows.earlier_run import EarlierRun
from raylrl.rows.earlier_split import earlier_identities, respelled_hashes
from raylrl.rows.lineage import Ancestor, exported_ancestors, inherited_rule, say_if_trained_on, without_trained
from raylrl.rows.row_keys import possible_identities
from raylrl.rows.sources import Source
from raylrl.store.checkpoints import RL, RunState
from raylrl.store.run import Run
from raylrl.store.saved_run import run_and_step
from raylrl.tasks.job import Job

TO_EVALUATE = "Name rows that it has not seen in data.eval, or set eval.every=0."


@dataclass(frozen=True)
class Dataset:
    train: Sequence[Item]
    eval: Sequence[Item]
    skipped: int
    rows_to_train: int
    """Over all epochs."""
    steps: int
    eval_every: int
    split_digest: str
    """A digest of which valid rows are in the training split. A checkpoint stores it as `layout`."""
    split: Split
    """How `eval` was taken from the rows, and which of them are trained on."""
    earlier_counts: Mapping[str, int] = field(default_factory=dict)
    """`EarlierRun.counts`, if an earlier release stored the last checkpoint."""

    def counts(self) -> dict[str, int]:
        counts = {"rows_train": len(self.train), "rows_eval": len(self.eval), "rows_skipped": self.skipped}
        return counts | {f"earlier_{name}": count for name, count in self.earlier_counts.items()}

    def eval_due(self, step: int) -> bool:
        return bool(self.eval) and (step % self.eval_every == 0 or step == self.steps)

    def is_finished(self, state: RunState) -> bool:
        """The last evaluation counts too, as a budget may have run out in it."""
        is_at_end = state.stage == RL and state.step == self.steps
        return is_at_end and (state.is_evaluated or not self.eval_due(state.step))

    def resumed(self, state: RunState, settings: Settings) -> "Dataset":
        """With the steps counted on from `state`: a run that is extended may have ended on a short batch."""
        if state.layout not in ("", self.split_digest):
            raise UsageError(
                "This run cannot resume, as other rows are now skipped or held out. Give it back its max_model_len, "
                "its sampling.max_tokens and its task's conversation_id, or choose another output."
            )
        if state.stage != RL:
            return self
        size, rows = settings.batch.prompts, self.rows_to_train
        if settings.steps is not None:
            rows = state.rows_trained + (settings.steps - state.step) * size
        steps = state.step + math.ceil((rows - state.rows_trained) / size)
        if settings.start_from and not state.has_recorded_split and steps <= state.step:
            raise UsageError(f"This fork begins at step {state.step}, and has none left. Give more steps or epochs.")
        if rows < state.rows_trained:
            raise UsageError(f"These epochs give {rows} rows, and this run has trained on {state.rows_trained}.")
        return replace(self, rows_to_train=rows, steps=steps)


def split_for(run: Run, sources: Sequence[Source]) -> Dataset:
    """The rows from where `run` stands. A fork that trains on other rows than its parent starts its epochs anew."""
    state, recorded = run.state, cast(Split | None, run.state.split)
    if state.retired and "trained" not in (recorded or {}):
        run.state = state = state.replace(retired=respelled_hashes(run.job, sources, state.retired))
    if state.is_from_earlier_release and run.last_checkpoint:
        earlier = EarlierRun(run.output.destination, run.last_checkpoint)
        data = split(run.job, *sources, split_digest=state.layout, recorded=recorded, earlier=earlier)
        data = replace(data, earlier_counts=earlier.counts)
        if "carried_over" in data.split:
            run.state = _moved_to(data, state, earlier, run.settings)
    elif state.has_recorded_split:
        data = split(run.job, *sources, split_digest=state.layout, recorded=recorded)
    else:
        ancestors = exported_ancestors(run.job)
        if recorded and (parent := run.settings.start_from):
            ancestors.insert(0, Ancestor(parent, recorded, run_and_step(parent)[0]))
        data = split(run.job, *sources, recorded=recorded, ancestors=ancestors)
    if state.parent_layout not in ("", data.split_digest):
        run.state = state.replace(parent_layout="", rows_trained=0, earlier_seeds=[])
    return data.resumed(run.state, run.settings)


def _moved_to(data: Dataset, state: RunState, earlier: EarlierRun, settings: Settings) -> RunState:
    """The run stands as far into its epochs as it did, so one that had finished them still has."""
    rows_before = earlier.counts.get("rows_train") or len(data.train)
    rows_trained = math.ceil(state.rows_trained * len(data.train) / rows_before)
    if settings.steps is None:
        rows_trained = min(rows_trained, data.rows_to_train)
    return state.replace(layout=data.split_digest, split=data.split, rows_trained=rows_trained)


def split(
    job: Job,
    *sources: Source,
    split_digest: str = "",
    recorded: Split | None = None,
    ancestors: Sequence[Ancestor] = (),
    earlier: EarlierRun | None = None,
) -> Dataset:
    """`split_digest` and `recorded` are those of a run that resumes. A new fork has only its parent's `recorded`."""
    settings = job.settings
    train = [source for source in sources if source.key.startswith(TRAIN)]
    sets = [source for source in sources if source.key.startswith(EVAL)]
    found = _as_it_began(job, train, sets, split_digest, recorded) if split_digest else None
    if earlier and _has_other_rows(earlier, sources, fits_its_layout=found is not None):
        found = _as_carried_over(job, train, sets, earlier)
    if found is None:  # If this run is not new, `Dataset.resumed` then refuses it.
        found = _as_new(job, train, sets, ancestors, recorded.get("sample_seed") if recorded else None)
    division, rule, inherited = found
    report_left_out(job, division)
    items = _mixed(job, {part.source.key: part.items for part in division.trained})
    evaluated = rows_to_evaluate(job, division.evaluated if settings.eval.every else [], rule.get("sample_seed"))
    rule["trained"] = IdentitySet([inherited.values, division.trained_identities]).encoded()
    size, skipped = settings.batch.prompts, sum(source.skipped for source in sources)
    rows = math.ceil((settings.epochs or 1) * len(items)) if settings.steps is None else settings.steps * size
    say(f"Rows: {len(items)} to train on, {len(evaluated)} to evaluate on, {skipped} skipped.")
    return Dataset(items, evaluated, skipped, rows, math.ceil(rows / size), settings.eval.every, division.layout, rule)


def _as_new(
    job: Job, train: Sequence[Source], sets: Sequence[Source], ancestors: Sequence[Ancestor], sample_seed: int | None
) -> tuple[Division, Split, IdentitySet]:
    """The division, its rule, and the rows that the policies have been trained on before this run."""
    rule = inherited_rule(ancestors, _fraction(job, sets))
    rule["sample_seed"] = sample_seed
    division = next(_divisions(job, train, sets, rule))
    if sets:
        say_if_trained_on(division.evaluated, ancestors)
    inherited = []
    for ancestor in ancestors:
        trained = ancestor.trained(job, train)
        if trained is not None:
            inherited.append(trained.values)
        if not (rule["fraction"] and job.settings.eval.every):
            continue
        if trained is None:
            say(f"{ancestor.name} has no record of the rows that it was trained on. They may be among those held out.")
        else:
            evaluated = without_trained(division.evaluated, trained, ancestor.name, TO_EVALUATE)
            division = replace(division, evaluated=evaluated)
    return division, rule, IdentitySet(inherited)


def _has_other_rows(earlier: EarlierRun, sources: Sequence[Source], *, fits_its_layout: bool) -> bool:
    """As many rows may have become valid as have ceased to be. Then only the layout shows it."""
    if any(earlier.valid_rows(source) not in (None, len(source.items)) for source in sources):
        return True
    return not fits_its_layout and any(source.skipped or earlier.skipped_rows(source) for source in sources)


def _as_carried_over(
    job: Job, train: Sequence[Source], sets: Sequence[Source], earlier: EarlierRun
) -> tuple[Division, Split, IdentitySet]:
    division, trained_before = carried_over(job, earlier, train, sets)
    rule = Split(fraction=earlier.rule["fraction"], seed=earlier.rule["seed"], by="spelling")
    rule["sample_seed"], rule["carried_over"] = job.settings.seed, division.recorded()
    return division, rule, trained_before


def _as_it_began(
    job: Job, train: Sequence[Source], sets: Sequence[Source], layout: str, recorded: Split | None
) -> tuple[Division, Split, IdentitySet] | None:
    """As `_as_new`, by whichever release's rule gives the run's `layout`."""
    seed = job.settings.seed
    if recorded and "trained" in recorded:
        rules, inherited = [recorded.copy()], IdentitySet.decoded(recorded["trained"])
    else:
        fraction = _fraction(job, sets) if job.settings.eval.every else 0.0
        rules = [Split(fraction=fraction, seed=own, by="spelling", sample_seed=seed) for own in (None, seed)]
        inherited = IdentitySet()
    for rule in rules:
        for division in _divisions(job, train, sets, rule):
            if division.layout != layout:
                continue
            if division.are_questions_apart:  # As at its start, it leaves out what its ancestors had trained on.
                evaluated = [part.without(inherited.has(part.identities)) for part in division.evaluated]
                division = replace(division, evaluated=evaluated)
            return division, rule, inherited
    return None


def _divisions(job: Job, train: Sequence[Source], sets: Sequence[Source], rule: Split) -> Iterator[Division]:
    """Today's division under `rule`, and then those of earlier releases, which missed some overlaps."""
    if "carried_over" in rule:
        if division := Division.from_record(rule["carried_over"], [*train, *sets]):
            yield division
        return
    if rule["fraction"]:
        by_conversation = held_out(job, train, rule)
        yield without_held_out_questions(by_conversation)
        yield by_conversation
        return
    whole = Division([Part.whole(source) for source in train], [Part.whole(source) for source in sets])
    is_any_told_apart = any(source.is_told_apart for source in (*train, *sets))

    def identities(part: Part) -> np.ndarray:
        if is_any_told_apart and part.source.key.startswith(EVAL):
            return possible_identities(job.of(part.source.key), (item.row for item in part.source.items))
        return part.identities

    yield without_evaluated(whole, identities)
    yield whole
    yield without_evaluated(whole, lambda part: earlier_identities(job, part.source))


def _fraction(job: Job, sets: Sequence[Source]) -> float:
    """A run that does not evaluate holds rows out only if its user gave the share, as for a later `raylrl eval`."""
    fraction, asked = job.settings.data.eval_fraction, job.asked.get("data", {})
    # A run's config.yaml has every setting, and must give the same run again.
    is_only_the_default = asked.keys() >= DataSettings.model_fields.keys() and fraction == DataSettings().eval_fraction
    is_asked = "eval_fraction" in asked and not is_only_the_default
    return fraction if not sets and (job.settings.eval.every or is_asked) else 0.0


def _mixed(job: Job, kept: Mapping[str, Subset[Item]]) -> Sequence[Item]:
    """With no weight at all, each source has its size. Otherwise one that is unset is 1."""
    if TRAIN in kept:
        return kept[TRAIN]
    given = {key: source.weight for key, source in job.settings.data.sources(TRAIN).items()}
    is_weighted = any(given.values())
    weights = {key: weight or (1 if is_weighted else len(kept[key])) for key, weight in given.items()}
    total = sum(weights.values())
    shares = (f"{weight / total:.0%} {name_of_source(key)} ({len(kept[key])} rows)" for key, weight in weights.items())
    say(f"Each step takes {', '.join(shares)}.")
    return Mixture(kept, weights)

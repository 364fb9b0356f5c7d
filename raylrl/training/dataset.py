"""A run's rows: split into those to train on and those to evaluate on, and counted into steps."""

import math
import random
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raylrl.config.data import EVAL, TRAIN, name_of_source
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.data.cache import cached
from raylrl.data.checks import to_json
from raylrl.data.items import Item, Mixture, Split, Subset, hold_out, rank_of
from raylrl.errors import UsageError
from raylrl.records import digest
from raylrl.store.checkpoints import RL, RunState
from raylrl.tasks.job import Job
from raylrl.training.sources import Source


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
    split: Split | None = None
    """How `eval` was taken from the rows to train on, if it was."""

    def counts(self) -> dict[str, int]:
        return {"rows_train": len(self.train), "rows_eval": len(self.eval), "rows_skipped": self.skipped}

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


def split(job: Job, *sources: Source, split_digest: str = "") -> Dataset:
    """`split_digest` is that of a run that resumes."""
    settings, rule = job.settings, None
    train, sets = ([it for it in sources if it.key.startswith(kind)] for kind in (TRAIN, EVAL))
    held: dict[str, Sequence[Item]] = {it.key: it.items for it in sets}
    if not sets and settings.eval.every:
        kept = {}
        for seed in (None, settings.seed):  # The second is for a run that 0.1.0 began.
            rule = Split(fraction=settings.data.eval_fraction, seed=seed)
            for source in train:
                kept[source.key], held[source.key] = hold_out_part(job, source, rule)
            if split_digest in ("", layout := _split_digest(kept, train)):
                break
    elif split_digest and split_digest == _split_digest(kept := _whole(train), train):
        layout = split_digest  # A resumed run may have begun with evaluated rows in training.
    else:
        kept = {it.key: _without_evaluated(job, it, sets) for it in train}
        layout = _split_digest(kept, train)
    items, evaluated = _mixed(job, kept), evaluated_part(job, held)
    size, skipped = settings.batch.prompts, sum(it.skipped for it in sources)
    rows = math.ceil((settings.epochs or 1) * len(items)) if settings.steps is None else settings.steps * size
    say(f"Rows: {len(items)} to train on, {len(evaluated)} to evaluate on, {skipped} skipped.")
    return Dataset(items, evaluated, skipped, rows, math.ceil(rows / size), settings.eval.every, layout, rule)


def _whole(sources: Sequence[Source]) -> dict[str, Subset[Item]]:
    return {it.key: Subset(it.items, range(len(it.items))) for it in sources}


def _mixed(job: Job, kept: Mapping[str, Subset[Item]]) -> Sequence[Item]:
    """With no weight at all, each source has its size. Otherwise one that is unset is 1."""
    if TRAIN in kept:
        return kept[TRAIN]
    given = {key: it.weight for key, it in job.settings.data.sources(TRAIN).items()}
    weights = {key: it or (1 if any(given.values()) else len(kept[key])) for key, it in given.items()}
    total = sum(weights.values())
    shares = (f"{it / total:.0%} {name_of_source(key)} ({len(kept[key])} rows)" for key, it in weights.items())
    say(f"Each step takes {', '.join(shares)}.")
    return Mixture(kept, weights)


def _split_digest(kept: Mapping[str, Subset[Item]], train: Sequence[Source]) -> str:
    is_trained: list[bool] = []
    for source in train:
        start = len(is_trained)
        is_trained += [False] * len(source.items)
        for place in kept[source.key].places:
            is_trained[start + place] = True
    return digest(is_trained)


def _without_evaluated(job: Job, train: Source, sets: Sequence[Source]) -> Subset[Item]:
    """Rows are the same if they ask the same, whatever their ids and other columns.

    A set that has the very name of `train` is meant to evaluate on trained rows.
    """

    def key(item: Item) -> str:
        return digest(job.of(item.source).task.first_prompts(item.row) or to_json(item.row))

    if not (sets := [it for it in sets if it.name != train.name]):
        return Subset(train.items, range(len(train.items)))
    evaluated, names = {key(item) for it in sets for item in it.items}, " or ".join(it.name for it in sets)

    def others() -> Sequence[int]:
        return array("Q", (place for place, item in enumerate(train.items) if key(item) not in evaluated))

    kept = Subset(train.items, cached(train.cache_key and digest([train.cache_key, sorted(evaluated)]), others))
    if not kept:
        raise UsageError(
            f"Every row of {train.name} is in {names} too, so none is left to train on. "
            "Unset data.eval to hold a part out, or give it the very name of data.train to evaluate on trained rows."
        )
    if len(kept) < len(train.items):
        say(f"{len(train.items) - len(kept)} rows of {train.name} are in {names} too, and are not trained on.")
    return kept


def hold_out_part(job: Job, source: Source, rule: Split) -> tuple[Subset[Item], Subset[Item]]:
    task = job.of(source.key).task
    if rule["seed"] is None and source.hold_out_ranks:
        return hold_out(source.items, source.hold_out_ranks, rule)
    return hold_out(source.items, (rank_of(task.conversation_id(it.row), rule["seed"]) for it in source.items), rule)


def evaluated_part(job: Job, held: Mapping[str, Sequence[Item]]) -> list[Item]:
    """`held` has each source's held-out rows, by its key."""
    sources, found = job.settings.data.sources(TRAIN, EVAL), list[Item]()
    for key, items in held.items():
        own = sources[key].max_rows if key in sources else None
        limit = min(own or job.settings.eval.max_rows or len(items), len(items))
        if limit < len(items):
            of_set = f" of {name}" if (name := name_of_source(key)) else ""
            say(f"Evaluation takes {limit} of {len(items)} held-out rows{of_set} ({key if own else 'eval'}.max_rows).")
        found += [items[it] for it in sorted(random.Random(job.settings.seed).sample(range(len(items)), limit))]
    return found

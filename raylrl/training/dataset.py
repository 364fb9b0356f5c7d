"""A job's rows: read, validated, measured after templating, and split. No weights load here."""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.data.checks import RowCounts, checked, to_json, well_formed
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.items import Item, MappedList, Split, Subset, hold_out
from raylrl.data.readers import read_records
from raylrl.data.record import Record
from raylrl.errors import PromptTooLong, SkipRow, UsageError
from raylrl.records import Row, digest
from raylrl.store.checkpoints import RL, RunState
from raylrl.tasks.job import Job

Measure = Callable[[Job, Row], Row]


@dataclass(frozen=True)
class Source:
    """The valid rows of one `data.*` setting."""

    name: str
    items: Sequence[Item]
    skipped: int = 0
    digest: str = ""
    """Of the rows as they were read, wherever from, and of how many were valid. A resume compares it."""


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
        if rows < state.rows_trained:
            raise UsageError(f"These epochs give {rows} rows, and this run has trained on {state.rows_trained}.")
        return replace(self, rows_to_train=rows, steps=steps)


def required_source(job: Job, key: str) -> str:
    source = getattr(job.settings.data, key)
    if not source:
        raise UsageError(f"This task has no rows of its own. Set data.{key} to a file, a folder or a hub data set.")
    return str(source)


def read_sources(job: Job) -> list[Source]:
    """`data.train`, and `data.eval` if the run evaluates on it."""
    settings = job.settings
    names = [
        required_source(job, "train"),
        *([settings.data.eval] if settings.data.eval and settings.eval.every else []),
    ]
    return [read_source(job, name, measure=check_length) for name in names]


def read_options(job: Job) -> ReadOptions:
    data = job.settings.data
    return ReadOptions(
        Columns(job.task.columns, data.columns), data.encoding, data.typed_cells, data.skip_totals, data.revisions
    )


def read_source(job: Job, name: str, *, measure: Measure | None) -> Source:
    content, options = hashlib.sha256(), read_options(job)

    def digested() -> Iterator[Record]:
        for record in map(well_formed, read_records(name, options)):
            content.update(to_json(record.value).encode(errors="replace"))
            yield checked(record, options.columns.applied)

    source = validated(job, name, digested(), measure=measure)
    return replace(source, digest=f"{content.hexdigest()[:32]}-{len(source.items)}")


def validated(job: Job, name: str, records: Iterable[Record], *, measure: Measure | None) -> Source:
    """`measure` checks a row's length. Raises at the first stage that finds a bad row, unless those are skipped."""
    task, data, counts = job.task, job.settings.data, RowCounts()
    valid = MappedList(counts.good(checked(it, task.validate) for it in records))
    # A task that does not validate its rows still needs a prompt in each, if it needs one in any.
    needs_prompt = any(checked(it, task.first_prompts).value for it in valid)
    is_refused = bool(counts.errors) and data.on_bad_row == "error"  # Then no tokenizer need load.

    def fitting(row: Row) -> Row:
        if needs_prompt and not task.first_prompts(row):
            raise KeyError("messages")
        if not measure or is_refused:
            return row
        if data.skips_long_rows and task.is_raw(row):
            return row  # A raw log that is too long may still give shorter rows, which are measured in their turn.
        try:
            return measure(job, row)
        except PromptTooLong as error:
            raise SkipRow(str(error)) if data.skips_long_rows else error from None

    usable = filter(counts.passes, (checked(it, fitting) for it in valid))
    items = MappedList(Item(task.row_id(it.value) or it.short_place, it.value) for it in usable)
    counts.conclude(name, skips=data.on_bad_row == "skip")
    try:
        task.check_rows(it.row for it in items)
    except ValueError as error:
        raise UsageError(f"{name}: {str(error).rstrip('.')}.") from None
    return Source(name, items, len(counts.bad))


def check_length(job: Job, row: Row) -> Row:
    """Raises ValueError unless each policy's first prompt leaves room for its reply."""
    for name, messages in job.task.first_prompts(row).items():
        model = job.settings.models[name]
        if model.is_hosted:
            chat = job.chat(name)
            for_eval = job.settings.eval.sampling.max_tokens if job.settings.eval.every else None
            length, limit = len(chat.encode_prompt(messages)), job.settings.data.max_prompt_tokens
            if limit and length > limit:
                raise PromptTooLong(f"the prompt is too long: {length} tokens, and data.max_prompt_tokens is {limit}")
            chat.check_fits(length, max(model.sampling.max_tokens, for_eval or 0))
    return row


def split(job: Job, train: Source, held_out: Source | None = None, *, split_digest: str = "") -> Dataset:
    """`split_digest` is that of a run that resumes."""
    settings = job.settings
    kept, held = Subset(train.items, range(len(train.items))), held_out.items if held_out else []
    rule = None
    if held_out is None and settings.eval.every:
        for seed in (None, settings.seed):  # The second is for a run that 0.1.0 began.
            rule = Split(fraction=settings.data.eval_fraction, seed=seed)
            kept, held = hold_out_part(job, train.items, rule)
            if split_digest in ("", _split_digest(kept, train)):
                break
    # Evaluated rows stay in training only if data.eval is data.train, or if the resumed run began with them.
    if held_out and held_out.name != train.name and split_digest != digest([True] * len(train.items)):
        kept = _without_evaluated(job, train, held_out)
    held = evaluated_part(job, held)
    size = settings.batch.prompts
    rows = math.ceil((settings.epochs or 1) * len(kept)) if settings.steps is None else settings.steps * size
    skipped = train.skipped + (held_out.skipped if held_out else 0)
    say(f"Rows: {len(kept)} to train on, {len(held)} to evaluate on, {skipped} skipped.")
    return Dataset(
        kept, held, skipped, rows, math.ceil(rows / size), settings.eval.every, _split_digest(kept, train), rule
    )


def _split_digest(kept: Subset[Item], train: Source) -> str:
    is_trained = [False] * len(train.items)
    for place in kept.places:
        is_trained[place] = True
    return digest(is_trained)


def _without_evaluated(job: Job, train: Source, held_out: Source) -> Subset[Item]:
    """Rows are the same if they ask the same, whatever their ids and other columns."""

    def key(item: Item) -> str:
        return digest(job.task.first_prompts(item.row) or to_json(item.row))

    evaluated = set(map(key, held_out.items))
    kept = Subset(train.items, (place for place, item in enumerate(train.items) if key(item) not in evaluated))
    if not kept:
        raise UsageError(
            f"Every row of {train.name} is in {held_out.name} too, so none is left to train on. "
            "Unset data.eval to hold a part out, or give it the very name of data.train to evaluate on trained rows."
        )
    if len(kept) < len(train.items):
        say(f"{len(train.items) - len(kept)} rows of {train.name} are in {held_out.name} too, and are not trained on.")
    return kept


def hold_out_part(job: Job, items: Sequence[Item], rule: Split) -> tuple[Subset[Item], Subset[Item]]:
    return hold_out(items, lambda item: job.task.conversation_id(item.row), rule)


def evaluated_part(job: Job, items: Sequence[Item]) -> list[Item]:
    limit = min(job.settings.eval.max_rows or len(items), len(items))
    if limit < len(items):
        say(f"Evaluation takes {limit} of {len(items)} held-out rows (eval.max_rows).")
    return [items[index] for index in sorted(random.Random(job.settings.seed).sample(range(len(items)), limit))]

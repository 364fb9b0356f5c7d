"""A job's rows: read, validated, measured after templating, and split. No weights load here."""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from raylrl.checkpoints.manifest import RunState
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.data.readers import Record, read_records
from raylrl.data.rows import Item, checked, describe_faults, good_records, hold_out, to_json
from raylrl.errors import PromptTooLong, SkipRow, UsageError
from raylrl.job import Job
from raylrl.records import Row, digest


@dataclass(frozen=True)
class Source:
    """The valid rows of one `data.*` setting."""

    name: str
    items: list[Item]
    skipped: int = 0
    digest: str = ""
    """Of the values as they were read, wherever from, and of how many were valid."""


@dataclass(frozen=True)
class Dataset:
    train: list[Item]
    eval: list[Item]
    skipped: int
    rows_to_train: int
    """Over all epochs."""
    steps: int
    layout: str
    """A digest of where the rows to train on lie among the valid ones."""

    def counts(self) -> dict[str, int]:
        return {"rows_train": len(self.train), "rows_eval": len(self.eval), "rows_skipped": self.skipped}

    def is_evaluated(self, step: int, settings: Settings) -> bool:
        return bool(self.eval) and (step % settings.eval.every == 0 or step == self.steps)

    def resumed(self, state: RunState, settings: Settings) -> "Dataset":
        """A run that is extended may have had a short batch, at what was then its end."""
        if state.layout not in ("", self.layout):
            raise UsageError(
                "This run cannot resume, as other rows are now skipped or held out. Give it back its max_model_len, "
                "its sampling.max_tokens and its task's conversation_id, or choose another output."
            )
        if state.stage != "step":
            return self
        size, rows = settings.batch.prompts, self.rows_to_train
        if settings.steps is not None:
            rows = state.rows_trained + (settings.steps - state.step) * size
        steps = state.step + math.ceil((rows - state.rows_trained) / size)
        if rows < state.rows_trained:
            raise UsageError(f"These epochs give {rows} rows, and this run has trained on {state.rows_trained}.")
        return replace(self, rows_to_train=rows, steps=steps)


def required(job: Job, key: str) -> str:
    source = getattr(job.settings.data, key)
    if not source:
        raise UsageError(f"This task has no rows of its own. Set data.{key} to a file, a folder or a hub data set.")
    return str(source)


def read_sources(job: Job) -> list[Source]:
    """A run's: `data.train`, and `data.eval` if it is used."""
    settings = job.settings
    names = [required(job, "train"), *([settings.data.eval] if settings.data.eval and settings.eval.every else [])]
    return [read_source(job, name, measure=check_length) for name in names]


def read_source(job: Job, name: str, *, measure: Callable[[Job, Row], Row] | None) -> Source:
    content = hashlib.sha256()

    def digested() -> Iterator[Record]:
        for record in read_records(name):
            content.update(to_json(record.value).encode(errors="replace"))
            yield record

    source = validated(job, name, digested(), measure=measure)
    return replace(source, digest=f"{content.hexdigest()[:32]}-{len(source.items)}")


def validated(job: Job, name: str, records: Iterable[Record], *, measure: Callable[[Job, Row], Row] | None) -> Source:
    """`measure` checks a row's length. Raises at the first stage that finds a bad row, unless those are skipped."""
    task, data = job.task, job.settings.data

    def measured(row: Row) -> Row:
        if not measure or (data.skips_long_rows and task.is_raw(row)):
            return row  # A raw log that is too long may still give shorter rows, which are measured in their turn.
        try:
            return measure(job, row)
        except PromptTooLong as error:
            raise SkipRow(str(error)) if data.skips_long_rows else error from None

    found = _flag_missing_prompts(job, checked(records, task.validate))
    if measure and (data.on_bad_row == "skip" or all(it.is_skipped or not it.fault for it in found)):
        found = checked(found, measured)
    items = [Item(task.row_id(it.value) or it.short_place, it.value) for it in usable(job, found, name)]
    try:
        task.check_rows(it.row for it in items)
    except ValueError as error:
        raise UsageError(f"{name}: {str(error).rstrip('.')}.") from None
    return Source(name, items, len(found) - len(items))


def usable(job: Job, records: list[Record], name: str) -> list[Record]:
    """The good records. A bad one is an error, unless such are skipped."""
    good, bad = good_records(records, name, skip=job.settings.data.on_bad_row == "skip")
    if bad:
        say(f"Skipped {len(bad)} of {len(records)} rows. {describe_faults(bad)}")
    return good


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


def split(job: Job, train: Source, held_out: Source | None = None) -> Dataset:
    settings = job.settings
    kept, held = train.items, held_out.items if held_out else []
    if held_out is None and settings.eval.every:
        kept, held = hold_out_part(job, kept)
    held = evaluated_part(job, held)
    size = settings.batch.prompts
    rows = math.ceil((settings.epochs or 1) * len(kept)) if settings.steps is None else settings.steps * size
    skipped = train.skipped + (held_out.skipped if held_out else 0)
    say(f"Rows: {len(kept)} to train on, {len(held)} to evaluate on, {skipped} skipped.")
    trained = set(map(id, kept))
    layout = digest([id(it) in trained for it in train.items])
    return Dataset(kept, held, skipped, rows, math.ceil(rows / size), layout)


def hold_out_part(job: Job, items: list[Item]) -> tuple[list[Item], list[Item]]:
    settings = job.settings
    return hold_out(items, lambda item: job.task.conversation_id(item.row), settings.data.eval_fraction, settings.seed)


def evaluated_part(job: Job, items: Sequence[Item]) -> list[Item]:
    limit = min(job.settings.eval.max_rows or len(items), len(items))
    if limit < len(items):
        say(f"Evaluation takes {limit} of {len(items)} held-out rows (eval.max_rows).")
    return [items[index] for index in sorted(random.Random(job.settings.seed).sample(range(len(items)), limit))]


def _flag_missing_prompts(job: Job, records: list[Record]) -> list[Record]:
    """A task that does not validate its rows still needs a prompt in each, if it needs one in any."""
    has_prompt = [bool(it.fault or job.task.first_prompts(it.value)) for it in records]
    if not any(has and not it.fault for has, it in zip(has_prompt, records, strict=True)):
        return records
    pairs = zip(has_prompt, records, strict=True)
    return [it if has else replace(it, fault="messages is missing") for has, it in pairs]

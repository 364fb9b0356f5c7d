"""A job's sources of rows: read, validated, and measured after templating. No weights load here."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from raylrl.config.data import EVAL, TRAIN, name_of_source
from raylrl.data.checks import RowCounts, checked, to_json, well_formed
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.items import Item, MappedList
from raylrl.data.readers import read_records
from raylrl.data.record import Record
from raylrl.data.turns import joined_turns, with_roles
from raylrl.errors import PromptTooLong, SkipRow, UsageError
from raylrl.records import Row
from raylrl.tasks.job import Job
from raylrl.training.examples import check_examples

Measure = Callable[[Job, Row], Row]


@dataclass(frozen=True)
class Source:
    """The valid rows of one `data.*` setting."""

    name: str
    items: Sequence[Item]
    skipped: int = 0
    digest: str = ""
    """Of the rows as they were read, wherever from, and of how many were valid. A resume compares it."""
    key: str = TRAIN
    """The setting that names it, such as `data.eval` or `data.train.math`."""


def source_keys(job: Job, *kinds: str) -> list[str]:
    """Of `TRAIN`, of `EVAL`, or of both."""
    if TRAIN in kinds and not job.settings.data.train:
        raise UsageError("This task has no rows of its own. Set data.train to a file, a folder or a hub data set.")
    return list(job.settings.data.sources(*kinds))


def read_sources(job: Job) -> list[Source]:
    """Those of `data.train`, and then those of `data.eval` if the run evaluates."""
    keys = source_keys(job, TRAIN, *[EVAL] * bool(job.settings.eval.every))
    return [read_source(job, key, measure=check_examples if job.settings.is_offline else check_length) for key in keys]


def read_options(job: Job) -> ReadOptions:
    data = job.settings.data
    return ReadOptions(
        Columns(job.task.columns, data.columns), data.encoding, data.typed_cells, data.skip_totals, data.revisions
    )


def read_source(job: Job, key: str, *, measure: Measure | None) -> Source:
    job, name = job.of(key), job.settings.data.sources(TRAIN, EVAL)[key].path
    content, options, data = hashlib.sha256(), read_options(job), job.settings.data

    def digested() -> Iterator[Record]:
        for record in map(well_formed, read_records(name, options)):
            content.update(to_json(record.value).encode(errors="replace"))
            yield checked(record, options.columns.applied)

    # Only a task that reads `messages` can want them joined. Any other may mean something else by `role` and `text`.
    turn_rows = data.turn_rows if data.turn_rows or {"messages", "prompt"} & set(job.task.columns) else False
    records = (checked(it, partial(with_roles, roles=data.roles)) for it in joined_turns(digested(), turn_rows))
    source = validated(job, name, records, key=key, measure=measure)
    return replace(source, digest=f"{content.hexdigest()[:32]}-{len(source.items)}")


def validated(job: Job, name: str, records: Iterable[Record], *, key: str, measure: Measure | None) -> Source:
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

    source = key if name_of_source(key) else ""
    usable = filter(counts.passes, (checked(it, fitting) for it in valid))
    items = MappedList(Item(task.row_id(it.value) or it.short_place, it.value, source) for it in usable)
    counts.conclude(name, skips=data.on_bad_row == "skip")
    try:
        task.check_rows(it.row for it in items)
    except ValueError as error:
        advice = f" A source can have its own settings, such as {source}.reward." if source else ""
        raise UsageError(f"{source or name}: {str(error).rstrip('.')}.{advice}") from None
    return Source(name, items, len(counts.bad), key=key)


def check_length(job: Job, row: Row) -> Row:
    """Raises ValueError unless each policy's first prompt leaves room for its reply."""
    for name, messages in job.first_prompts(row).items():
        model = job.settings.models[name]
        if model.is_hosted:
            chat = job.chat(name)
            for_eval = job.settings.eval.sampling.max_tokens if job.settings.eval.every else None
            length, limit = len(chat.encode_prompt(messages)), job.settings.data.max_prompt_tokens
            if limit and length > limit:
                raise PromptTooLong(f"the prompt is too long: {length} tokens, and data.max_prompt_tokens is {limit}")
            chat.check_fits(length, max(model.sampling.max_tokens, for_eval or 0))
    return row

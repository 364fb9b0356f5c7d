"""A job's sources of rows: read, validated, and measured after templating. No weights load here."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raylrl.config.data import EVAL, TRAIN, name_of_source
from raylrl.data.cache import cached
from raylrl.data.checks import Check, RowCounts, checked, to_json, with_json
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.identity import identity_of
from raylrl.data.items import Item, Items
from raylrl.data.readers import content_digest, read_records
from raylrl.data.record import Record
from raylrl.data.turns import joined_turns, with_roles
from raylrl.errors import PromptTooLong, UsageError
from raylrl.records import Row
from raylrl.rows.cache_keys import rows_key
from raylrl.rows.examples import check_examples
from raylrl.rows.row_keys import conversation_rank, hold_out_ranks
from raylrl.rows.validation import Measure, Prompts, usable_rows, valid_rows
from raylrl.tasks.job import Job

MIN_CACHED_BYTES = 2**21  # Fewer are read about as fast as their key is made.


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
    cache_key: str | None = None
    """Of all that its items depend on, if they may be cached."""
    raw_rows: int = 0
    hold_out_ranks: Sequence[int] = ()
    """Each item's `rank_of`, if they were found as the items were checked."""
    is_told_apart: bool = False
    """Whether some of its rows ask so much alike that they are known by their columns."""

    @property
    def identities(self) -> np.ndarray:
        """Items that no task has validated are known by their columns."""
        if isinstance(self.items, Items):
            return np.asarray(self.items.identities)
        return np.array([identity_of(item.row) for item in self.items], np.uint64)


def ranks_of(job: Job, source: Source) -> Sequence[int]:
    if source.hold_out_ranks:
        return source.hold_out_ranks
    task = job.of(source.key).task
    ranks, is_named = zip(*(conversation_rank(task, item.row) for item in source.items), strict=True)
    return hold_out_ranks(array("Q", ranks), is_named, array("Q", source.identities))


def source_keys(job: Job, *kinds: str) -> list[str]:
    """Of `TRAIN`, of `EVAL`, or of both."""
    if TRAIN in kinds and not job.settings.data.train:
        raise UsageError("This task has no rows of its own. Set data.train to a file, a folder or a hub data set.")
    return list(job.settings.data.sources(*kinds))


def read_sources(job: Job) -> list[Source]:
    """Those of `data.train`, and then those of `data.eval`.

    A run that does not evaluate still reads the sets that its user named, to keep their rows out of training.
    """
    measure = check_answers if job.settings.is_offline else check_length
    sources = [read_source(job, key, measure=measure) for key in source_keys(job, TRAIN)]
    for key in source_keys(job, EVAL):
        if job.settings.eval.every:
            sources.append(read_source(job, key, measure=measure))
        elif job.asked.get("data", {}).get("eval"):
            sources.append(replace(read_source(job, key, measure=None), raw_rows=0))  # So that none is prepared.
    return sources


def read_options(job: Job) -> ReadOptions:
    data = job.settings.data
    return ReadOptions(
        Columns(job.task.columns, data.columns), data.encoding, data.typed_cells, data.skip_totals, data.revisions
    )


def read_source(job: Job, key: str, *, measure: Measure | None) -> Source:
    job, name = job.of(key), job.settings.data.sources(TRAIN, EVAL)[key].path

    def content() -> str | None:
        return content_digest(name, job.settings.data.revisions, min_bytes=MIN_CACHED_BYTES)

    return cached_source(job, key, content, measure, partial(_read_and_validated, job, name, key, measure))


def cached_source(
    job: Job, key: str, content: Callable[[], str | None], measure: Measure | None, read: Callable[[], Source]
) -> Source:
    """What `read` gives, from the cache if it can be. `content` gives a digest of the rows, or None for no cache."""
    before = rows_key(job, key, content(), measure)

    def read_with_key() -> Source:
        source = read()
        is_unchanged = before and rows_key(job, key, content(), measure) == before
        return replace(source, cache_key=before) if is_unchanged else source

    return cached(before, read_with_key, keeps=lambda source: bool(source.cache_key))


def _read_and_validated(job: Job, name: str, key: str, measure: Measure | None) -> Source:
    content = hashlib.sha256()
    records = named_records(job, name, read_options(job).columns.applied, content.update)
    source = validated(job, name, records, key=key, measure=measure)
    return replace(source, digest=f"{content.hexdigest()[:32]}-{len(source.items)}")


def named_records(
    job: Job, name: str, name_columns: Check, on_read: Callable[[bytes], object] = len
) -> Iterator[Record]:
    """A source's rows as the task is given them. `on_read` gets the JSON of each row as the file has it."""
    data = job.settings.data

    def named() -> Iterator[Record]:
        for record, text in map(with_json, read_records(name, read_options(job))):
            on_read(text or to_json(record.value).encode(errors="replace"))
            yield checked(record, name_columns)

    # Only a task that reads `messages` can want them joined. Any other may mean something else by `role` and `text`.
    turn_rows = data.turn_rows if data.turn_rows or {"messages", "prompt"} & set(job.task.columns) else False
    records = joined_turns(named(), turn_rows)
    if data.roles:
        return (checked(record, partial(with_roles, roles=data.roles)) for record in records)
    return records


def validated(job: Job, name: str, records: Iterable[Record], *, key: str, measure: Measure | None) -> Source:
    """`measure` checks a row's length. Raises at the first stage that finds a bad row, unless those are skipped."""
    task, data, counts = job.task, job.settings.data, RowCounts()
    valid = valid_rows(task, records, counts)
    if counts.errors and data.on_bad_row == "error":
        measure = None  # The source is refused anyway, so no tokenizer need load.
    usable = usable_rows(job, valid, counts, measure, is_split=not data.eval)
    source = key if name_of_source(key) else ""
    items = Items(usable.rows, source, usable.identities)
    counts.conclude(name, skips=data.on_bad_row == "skip")
    try:
        task.check_rows(it.row for it in items)
    except ValueError as error:
        advice = f" A source can have its own settings, such as {source}.reward." if source else ""
        raise UsageError(f"{source or name}: {str(error).rstrip('.')}.{advice}") from None
    return Source(
        name,
        items,
        len(counts.bad),
        key=key,
        raw_rows=usable.raw_rows,
        hold_out_ranks=usable.hold_out_ranks,
        is_told_apart=usable.is_told_apart,
    )


def check_length(job: Job, row: Row, prompts: Prompts) -> None:
    """Raises ValueError unless each policy's first prompt leaves room for its reply."""
    settings = job.settings
    for name, messages in (prompts or job.task.first_prompts(row)).items():
        model = settings.models[name]
        if model.is_hosted:
            chat, limit = job.chat(name), settings.data.max_prompt_tokens
            for_eval = settings.eval.sampling.max_tokens if settings.eval.every else None
            for_reply = max(model.sampling.max_tokens, for_eval or 0)
            room = min(chat.max_length - for_reply, limit or chat.max_length)
            length = chat.prompt_length(job.prompt(messages), exact_above=room)
            if limit and length > limit:
                raise PromptTooLong(f"the prompt is too long: {length} tokens, and data.max_prompt_tokens is {limit}")
            chat.check_fits(length, for_reply)


def check_answers(job: Job, row: Row, prompts: Prompts) -> None:
    """The measure under SFT and DPO, which train on the row's own answers."""
    check_examples(job, row)

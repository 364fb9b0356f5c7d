"""Hashes each row by its *spelling*, the exact text that its file has, as release 0.1.0 did to split and compare rows.

Today rows are compared by their identities, which are digests of what the rows ask, however that is spelled. But a run
keeps the rule by which it first held rows out, and passes that rule on to the runs that start from its weights. So some
runs still go by spelling.

`EarlierRowReader` is a frozen copy of how release 0.1.0 read a row, and "then" means under that release. Its method
`as_validated_in_0_1_0` takes a row both as the file has it and as today's task returns it, and gives what the
task returned then.

A source is the valid rows of one `data.*` setting, and a job is a task with its settings. An item is a valid row with
its id, and a record is any row with its place in its file.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from raylrl.data.cache import cached
from raylrl.data.checks import to_json
from raylrl.data.identity import identity_as_hex
from raylrl.data.items import Items, RowPlace
from raylrl.data.record import Record
from raylrl.data.sequences import UINT64
from raylrl.data.split_rule import rank_of
from raylrl.records import Row, digest
from raylrl.rows.sources import Source, read_task_records
from raylrl.store.samples import row_hash
from raylrl.tasks.earlier_rows import UNREADABLE_ROW_ERRORS, EarlierRowReader
from raylrl.tasks.job import Job

HEX_DIGITS_OF_UINT64 = 16


def ranks_by_spelling(job: Job, source: Source, seed: int | None) -> Sequence[int]:
    """Returns the rank of each row's conversation, which is a hash. The rows with the lowest ranks are held out."""

    def compute_ranks() -> Sequence[int]:
        earlier_reader = EarlierRowReader(job.for_source(source.setting_key))
        keys = _keys_of_rows(job, source, earlier_reader.conversation_id)
        return array(UINT64, (rank_of(key, seed) for key in keys))

    return cached(_cache_key(source, "earlier ranks", seed), compute_ranks)


def prompt_digests(job: Job, source: Source) -> np.ndarray:
    """Returns a 64-bit digest of each row's prompts as they were spelled.

    Release 0.1.0 left a row of `data.train` out of training if a row of `data.eval` had the same digest.
    """
    earlier_reader = EarlierRowReader(job.for_source(source.setting_key))

    def compute_digests() -> Sequence[int]:
        hex_digests = _keys_of_rows(job, source, partial(_hex_digest_of_prompts, earlier_reader))
        return array(UINT64, (_as_uint64(hex_digest) for hex_digest in hex_digests))

    # The label only tells this entry of the cache from the source's other entries.
    return np.asarray(cached(_cache_key(source, "earlier identities"), compute_digests))


def prompt_digests_of_skipped(job: Job, source: Source) -> np.ndarray:
    """Returns the `prompt_digests` of the source's rows that are skipped today, and that may have been valid then."""
    digests = array(UINT64)
    file_items = _items_read_from_file(source)
    if not source.skipped_count or file_items is None:
        return np.asarray(digests)
    source_job = job.for_source(source.setting_key)
    earlier_reader = EarlierRowReader(source_job)
    valid_places = {place for place, _row in file_items.with_places()}
    for record in read_task_records(source_job, source.path, rename_columns=earlier_reader.rename_columns):
        if record.fault or _place_of(record) in valid_places:
            continue
        with suppress(*UNREADABLE_ROW_ERRORS):
            # Today's task gives no row for this record, so the row as it was read stands in for `todays_row`.
            row = earlier_reader.as_validated_in_0_1_0(file_row=record.value, todays_row=record.value)
            digests.append(_as_uint64(_hex_digest_of_prompts(earlier_reader, row)))
    return np.asarray(digests)


def upgrade_row_hashes(job: Job, sources: Sequence[Source], hashes: Sequence[str]) -> list[str]:
    """Returns today's `row_hash` for each row that had one of `hashes` then. A hash that fits no row is kept.

    `row_hash` is a digest of all of a row's columns, so it changed wherever the form of the row did.
    """
    wanted_hashes = set(hashes)
    todays_hashes = {}
    for source in sources:
        for item, earlier_row in zip(source.items, _rows_as_spelled(job, source), strict=True):
            earlier_hash = row_hash(earlier_row)
            if earlier_hash in wanted_hashes:
                todays_hashes[earlier_hash] = row_hash(item.row)
    return [todays_hashes.get(earlier_hash, earlier_hash) for earlier_hash in hashes]


def _cache_key(source: Source, *what: object) -> str | None:
    """Returns the key under which something that is computed from the source is cached, if the source itself is."""
    if not source.cache_key:
        return None
    return digest([source.cache_key, *what])


def _hex_digest_of_prompts(earlier_reader: EarlierRowReader, row: Row) -> str:
    """Returns a digest of the first prompt that the row gives each policy, or of the whole row if it gives none."""
    prompts = earlier_reader.first_prompt_by_policy(row)
    return digest(prompts or to_json(row))


def _as_uint64(hex_digest: str) -> int:
    return int(hex_digest[:HEX_DIGITS_OF_UINT64], base=16)


def _keys_of_rows(job: Job, source: Source, key_of: Callable[[Row], str]) -> Iterator[str]:
    """Yields `key_of(row)` for each row as it was spelled, or its identity if release 0.1.0 could not read the row."""
    for row, identity in zip(_rows_as_spelled(job, source), source.identities.tolist(), strict=True):
        try:
            key = key_of(row)
        except UNREADABLE_ROW_ERRORS:
            key = identity_as_hex(identity)
        yield key


def _rows_as_spelled(job: Job, source: Source) -> Iterator[Row]:
    """Yields each of the source's valid rows in the form that release 0.1.0 gave it.

    The file is read again, as today's rows have lost some of its spelling, such as the nulls that Parquet adds.
    """
    source_job = job.for_source(source.setting_key)
    earlier_reader = EarlierRowReader(source_job)
    file_items = _items_read_from_file(source)
    if file_items is None:
        for item in source.items:
            yield earlier_reader.as_validated_in_0_1_0(file_row=None, todays_row=item.row)
        return
    records = read_task_records(source_job, source.path, rename_columns=earlier_reader.rename_columns)
    for place, row in file_items.with_places():
        yield earlier_reader.as_validated_in_0_1_0(file_row=_advance_to(place, records), todays_row=row)


def _items_read_from_file(source: Source) -> Items | None:
    """Returns the source's items, which know their places in its files, or None if the rows come from no file.

    Rows that the task's `prepare` has made from raw logs are in no file, and their source has no `rows_digest`. Nor
    does a source that was built from a plain list of items have any places.
    """
    if source.rows_digest and isinstance(source.items, Items):
        return source.items
    return None


def _advance_to(place: RowPlace, records: Iterator[Record]) -> Any:
    """Advances `records` past the one at `place`, and returns that record's row.

    The items were read from these same records, in this order. So a place is missing only if the file has changed since
    then, and this returns None for that place and for every later one.
    """
    for record in records:
        if _place_of(record) == place:
            return record.value
    return None


def _place_of(record: Record) -> RowPlace:
    return record.source, record.place_kind, record.number

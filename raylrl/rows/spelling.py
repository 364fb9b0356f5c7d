"""Hashes each row by its *spelling*, the exact text that its file has, as release 0.1.0 did to split and compare rows.

Today rows are compared by their identities, which are digests of what the rows ask, however that is spelled. But a run
keeps the rule by which it first held rows out, and passes that rule on to the runs that start from its weights. So some
runs still go by spelling.

`EarlierRows` is a frozen copy of how release 0.1.0 read a row, and "then" means under that release. A source is the
valid rows of one `data.*` setting, and a job is a task with its settings. A record is a row with its place in its file.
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
from raylrl.rows.sources import Source, named_records
from raylrl.store.samples import row_hash
from raylrl.tasks.earlier_rows import NOT_READABLE_THEN, EarlierRows
from raylrl.tasks.job import Job

HEX_DIGITS_OF_UINT64 = 16


def ranks_by_spelling(job: Job, source: Source, seed: int | None) -> Sequence[int]:
    """Returns the rank of each row's conversation, which is a hash. The rows with the lowest ranks are held out."""

    def compute_ranks() -> Sequence[int]:
        earlier_rows = EarlierRows(job.for_source(source.key))
        keys = _keys_of_rows(job, source, earlier_rows.conversation_id)
        return array(UINT64, (rank_of(key, seed) for key in keys))

    return cached(_cache_key(source, "earlier ranks", seed), compute_ranks)


def prompt_digests(job: Job, source: Source) -> np.ndarray:
    """Returns a 64-bit digest of each row's prompts as they were spelled.

    Release 0.1.0 left a row of `data.train` out of training if a row of `data.eval` had the same digest.
    """
    earlier_rows = EarlierRows(job.for_source(source.key))

    def compute_digests() -> Sequence[int]:
        hex_digests = _keys_of_rows(job, source, partial(_hex_digest_of_prompts, earlier_rows))
        return array(UINT64, (_as_uint64(hex_digest) for hex_digest in hex_digests))

    return np.asarray(cached(_cache_key(source, "earlier identities"), compute_digests))


def prompt_digests_of_skipped(job: Job, source: Source) -> np.ndarray:
    """Returns the `prompt_digests` of the source's rows that are skipped today, and that may have been valid then."""
    digests = array(UINT64)
    if not source.skipped:
        return np.asarray(digests)
    if not source.digest or not isinstance(source.items, Items):  # Prepared rows have no digest, and no file to read.
        return np.asarray(digests)
    source_job = job.for_source(source.key)
    earlier_rows = EarlierRows(source_job)
    valid_places = {place for place, _row in source.items.with_places()}
    for record in named_records(source_job, source.name, earlier_rows.with_named_columns):
        if record.fault or _place_of(record) in valid_places:
            continue
        with suppress(*NOT_READABLE_THEN):
            # Today's task gives no row for this record, so the row as it was read stands in for `as_now`.
            row = earlier_rows.validated(as_read=record.value, as_now=record.value)
            digests.append(_as_uint64(_hex_digest_of_prompts(earlier_rows, row)))
    return np.asarray(digests)


def respelled_hashes(job: Job, sources: Sequence[Source], hashes: Sequence[str]) -> list[str]:
    """Returns today's `row_hash` for each row that had one of `hashes` then. A hash that fits no row is kept."""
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


def _hex_digest_of_prompts(earlier_rows: EarlierRows, row: Row) -> str:
    """Returns a digest of the row's prompts, or of the whole row if it has none."""
    prompts = earlier_rows.first_prompts(row)
    return digest(prompts or to_json(row))


def _as_uint64(hex_digest: str) -> int:
    return int(hex_digest[:HEX_DIGITS_OF_UINT64], base=16)


def _keys_of_rows(job: Job, source: Source, key_of: Callable[[Row], str]) -> Iterator[str]:
    """Yields `key_of(row)` for each row as it was spelled, or its identity if release 0.1.0 could not read the row."""
    for row, identity in zip(_rows_as_spelled(job, source), source.identities.tolist(), strict=True):
        try:
            key = key_of(row)
        except NOT_READABLE_THEN:
            key = identity_as_hex(identity)
        yield key


def _rows_as_spelled(job: Job, source: Source) -> Iterator[Row]:
    """Yields each of the source's valid rows in the form that release 0.1.0 gave it.

    The file is read again, as today's rows have lost some of its spelling, such as the nulls that Parquet adds.
    `earlier_rows.validated` takes the row `as_read` from the file, and falls back on `as_now`, which is today's row.
    """
    source_job = job.for_source(source.key)
    earlier_rows = EarlierRows(source_job)
    if not source.digest or not isinstance(source.items, Items):  # Prepared rows have no digest, and no file to read.
        for item in source.items:
            yield earlier_rows.validated(as_read=None, as_now=item.row)
        return
    records = named_records(source_job, source.name, earlier_rows.with_named_columns)
    for place, row in source.items.with_places():
        yield earlier_rows.validated(as_read=_advance_to(place, records), as_now=row)


def _advance_to(place: RowPlace, records: Iterator[Record]) -> Any:
    """Advances `records` past the one at `place`, and returns that record's row. Returns None if there is none."""
    for record in records:
        if _place_of(record) == place:
            return record.value
    return None


def _place_of(record: Record) -> RowPlace:
    return record.source, record.unit, record.number

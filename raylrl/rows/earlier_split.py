"""The rules by which runs were split before rows had an identity. Those runs, their forks and exports keep them."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from raylrl.data.cache import cached
from raylrl.data.checks import to_json
from raylrl.data.identity import as_text
from raylrl.data.items import Items, rank_of
from raylrl.records import Row, digest
from raylrl.rows.sources import Source, named_records
from raylrl.store.folder import row_hash
from raylrl.tasks.earlier_rows import NOT_READABLE_THEN, EarlierRows
from raylrl.tasks.job import Job


def earlier_ranks(job: Job, source: Source, seed: int | None) -> Sequence[int]:
    """Each row's `rank_of`, by how it was spelled."""

    def ranks() -> Sequence[int]:
        earlier = EarlierRows(job.of(source.key))
        return array("Q", (rank_of(key, seed) for key in _keys(job, source, earlier.conversation_id)))

    return cached(source.cache_key and digest([source.cache_key, "earlier ranks", seed]), ranks)


def earlier_identities(job: Job, source: Source) -> np.ndarray:
    """What a row of data.train had to share with one of data.eval, to be left out."""
    earlier = EarlierRows(job.of(source.key))

    def identities() -> Sequence[int]:
        keys = _keys(job, source, partial(_asked, earlier))
        return array("Q", (int(key[:16], 16) for key in keys))

    return np.asarray(cached(source.cache_key and digest([source.cache_key, "earlier identities"]), identities))


def earlier_identities_of_skipped(job: Job, source: Source) -> np.ndarray:
    """As `earlier_identities`, for the rows of the source that are not valid now, and may have been then."""
    found = array("Q")
    if source.skipped and source.digest and isinstance(source.items, Items):
        earlier = EarlierRows(job := job.of(source.key))
        valid = {place for place, _ in source.items.with_places()}
        for record in named_records(job, source.name, earlier.with_named_columns):
            if not record.fault and record[:3] not in valid:
                with suppress(*NOT_READABLE_THEN):
                    found.append(int(_asked(earlier, earlier.validated(record.value, record.value))[:16], 16))
    return np.asarray(found)


def respelled_hashes(job: Job, sources: Sequence[Source], hashes: Sequence[str]) -> list[str]:
    """For each `row_hash` of a row as it was spelled, the one that the row has now."""
    wanted, found = set(hashes), {}
    for source in sources:
        for item, row in zip(source.items, _earlier_rows(job, source), strict=True):
            if (before := row_hash(row)) in wanted:
                found[before] = row_hash(item.row)
    return [found.get(before, before) for before in hashes]


def _asked(earlier: EarlierRows, row: Row) -> str:
    return digest(earlier.first_prompts(row) or to_json(row))


def _keys(job: Job, source: Source, key_of: Callable[[Row], str]) -> Iterator[str]:
    """A row that could not be read then had no key, so its identity serves."""
    for row, identity in zip(_earlier_rows(job, source), source.identities.tolist(), strict=True):
        try:
            key = key_of(row)
        except NOT_READABLE_THEN:
            key = as_text(identity)
        yield key


def _earlier_rows(job: Job, source: Source) -> Iterator[Row]:
    """The file is read again, as today's rows have lost some of its spelling, such as Parquet's nulls."""
    earlier = EarlierRows(job := job.of(source.key))
    if not (source.digest and isinstance(source.items, Items)):  # Prepared rows have no digest.
        yield from (earlier.validated(None, item.row) for item in source.items)
        return
    records = named_records(job, source.name, earlier.with_named_columns)
    for place, row in source.items.with_places():
        as_read: Any = next((record.value for record in records if record[:3] == place), None)
        yield earlier.validated(as_read, row)

"""The rules by which runs were split before rows had an identity. Those runs, their forks and exports keep them."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raylrl.data.cache import cached
from raylrl.data.checks import to_json
from raylrl.data.items import Items, rank_of
from raylrl.records import Row, digest
from raylrl.tasks.earlier_rows import EarlierRows
from raylrl.tasks.job import Job
from raylrl.training.sources import Source, named_records


def earlier_ranks(job: Job, source: Source, seed: int | None) -> Sequence[int]:
    """Each row's `rank_of`, by how it was spelled."""

    def ranks() -> Sequence[int]:
        earlier = EarlierRows(job.of(source.key))
        return array("Q", (rank_of(earlier.conversation_id(row), seed) for row in _earlier_rows(job, source)))

    return cached(source.cache_key and digest([source.cache_key, "earlier ranks", seed]), ranks)


def earlier_identities(job: Job, source: Source) -> np.ndarray:
    """What a row of data.train had to share with one of data.eval, to be left out."""
    task = job.of(source.key).task

    def identities() -> Sequence[int]:
        keys = (digest(task.first_prompts(row) or to_json(row)) for row in _earlier_rows(job, source))
        return array("Q", (int(key[:16], 16) for key in keys))

    return np.asarray(cached(source.cache_key and digest([source.cache_key, "earlier identities"]), identities))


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

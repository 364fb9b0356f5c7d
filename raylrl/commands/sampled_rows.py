"""Finds the row that each of a run's samples answers, wherever that row stands in its source today.

A *sample* is the line that a run stored for one reply, and a *source* is the rows that one `data.*` setting names.
`raylrl score replies=RUN` needs each sample's row to compute its reward again. A sample and a row are matched by
*marks*. These are the kinds of mark, from the surest to the least sure:

- "row_hash": a digest of all of the row's columns.
- "identity": a digest of the question or prompt in the row, which survives reformatting or moving the row.

An older run stored no identities. For its samples, these take the place of "identity":

- "place": the row's id, if its source is unchanged. Such an id may be only a place in a file, like `rows.jsonl:4`.
- "prompt": a digest of the first prompt.
- "id": the row's id, if the task itself gives the row one.

An *item* is a row with its id, its identity and its source. A *job* is a task with its checked settings.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.conversation.types import Message
from raylrl.data.identity import identity_of
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.rows.preparation import with_prepared_rows
from raylrl.rows.sources import read_source
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.folder import prepared_rows_file
from raylrl.store.samples import row_hash
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job


class Mark(NamedTuple):
    """Something by which a row is recognised within its source."""

    source: str
    kind: str
    value: object


class SampledRowIndex:
    """An index of the rows that the given samples may answer."""

    def __init__(self, job: Job, run: SavedRun, samples: Sequence[Row], *, is_eval: bool) -> None:
        self._job = job
        self._items_by_mark: dict[Mark, list[Item]] = defaultdict(list)
        self._wanted_marks: set[Mark] = set()
        for sample in samples:
            self._wanted_marks.update(self._marks_of_sample(sample))
        self._sampled_identities = {sample.get("identity") for sample in samples}
        self._sampled_ids = {sample["row_id"] for sample in samples}
        self._has_older_samples = not all(sample.get("identity") for sample in samples)

        stored_digests = _stored_source_digests(run) if self._has_older_samples else {}
        data_settings = job.settings.data
        rows_setting = DATA_EVAL_KEY if is_eval and data_settings.eval else DATA_TRAIN_KEY
        for source_key in data_settings.sources(rows_setting):
            source = read_source(job, source_key, length_check=None)  # No row is left out for being too long.
            is_unchanged = _content_part(source.rows_digest) == _content_part(stored_digests.get(source_key, ""))
            if run.store.has(prepared_rows_file(source_key)):
                # The run turned this source's raw data into training rows, and stored them. Its samples answer those.
                source = with_prepared_rows(job, source, stored=run.store.read(prepared_rows_file(source_key)))
            for item in source.items:
                self._index(item, source_is_unchanged=is_unchanged)

    def item_of(self, sample: Row) -> Item | None:
        """Returns the row that `sample` answers, or None if it is gone.

        The sample's marks are tried from the surest down, until some row has one. If several rows have that mark, a row
        with the sample's id is preferred.
        """
        for mark in self._marks_of_sample(sample):
            items = self._items_by_mark.get(mark)
            if not items:
                continue
            for item in items:
                if item.id == sample["row_id"]:
                    return item
            return items[0]
        return None

    def _index(self, item: Item, source_is_unchanged: bool) -> None:
        """Files the row under each of its marks that some sample has too."""
        may_be_sampled = (
            self._has_older_samples or item.identity in self._sampled_identities or item.id in self._sampled_ids
        )
        if not may_be_sampled:  # Hashing a row is slow.
            return
        marks = [Mark(item.source, "identity", item.identity), Mark(item.source, "row_hash", row_hash(item.row))]
        if self._has_older_samples:
            marks.extend(self._marks_for_older_samples(item, source_is_unchanged))
        for mark in self._wanted_marks.intersection(marks):
            self._items_by_mark[mark].append(item)

    def _marks_of_sample(self, sample: Row) -> Iterator[Mark]:
        """Yields the marks that the sample's row should have, with the surest first."""
        source = sample.get("source", "")
        yield Mark(source, "row_hash", sample.get("row_hash"))
        if sample.get("identity"):
            yield Mark(source, "identity", sample["identity"])
            return
        yield Mark(source, "place", sample["row_id"])
        # The digest leaves out a system message that only repeats the setting `system_prompt`.
        system_prompt = self._job.for_source(source).settings.system_prompt
        yield Mark(source, "prompt", identity_of(first_prompt_of_sample(sample), system_prompt))
        yield Mark(source, "id", sample["row_id"])

    def _marks_for_older_samples(self, item: Item, source_is_unchanged: bool) -> Iterator[Mark]:
        """Yields those of the row's marks by which a sample without an identity can find it."""
        source_job = self._job.for_source(item.source)  # A source may have its own task and settings.
        if source_is_unchanged:
            yield Mark(item.source, "place", item.id)
        for prompt in source_job.task.first_prompts(item.row).values():
            yield Mark(item.source, "prompt", identity_of(prompt, source_job.settings.system_prompt))
        if source_job.task.row_id(item.row):
            yield Mark(item.source, "id", item.id)


def first_prompt_of_sample(sample: Row) -> list[Message]:
    """Returns the prompt of the sample's first turn."""
    first_turn = sample["earlier"][0] if sample.get("earlier") else sample
    prompt = first_turn["prompt"]
    if isinstance(prompt, int):  # A number N is short for the first N messages of the last turn's prompt.
        return list(sample["prompt"][:prompt])
    return list(prompt)


def _stored_source_digests(run: SavedRun) -> dict[str, str]:
    """Returns the digest that each source had, by its key, or nothing if the run has no checkpoint that can be read."""
    with suppress(UsageError):
        checkpoint = CheckpointStore(run.path).latest()
        if checkpoint:
            return checkpoint.inputs  # These are the digests of all that the run read, by the setting's key.
    return {}


def _content_part(source_digest: str) -> str:
    """Returns the part of a source's digest that covers its rows. After a dash comes the count of valid rows."""
    return source_digest.split("-")[0]

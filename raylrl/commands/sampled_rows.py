"""Finds the row that a line of a run's samples answers, wherever that row now stands in its source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from raylrl.config.data import EVAL, TRAIN
from raylrl.conversation.types import Message
from raylrl.data.identity import identity_of
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.rows.preparation import as_prepared
from raylrl.rows.sources import read_source
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.folder import prepared_file
from raylrl.store.samples import row_hash
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job

Mark = tuple[str, str, object]
"""A source, a kind of mark, and the mark that a row has."""


class SampledRows:
    """A line's row is one with the same identity. A line from before there were identities goes by what it does have.

    That is its row's hash, its prompt, or an id. A place in a file is an id only for as long as the file is unchanged.
    """

    def __init__(self, job: Job, run: SavedRun, lines: Sequence[Row], *, is_eval: bool) -> None:
        self._job = job
        self._items: dict[Mark, list[Item]] = defaultdict(list)
        wanted = {mark for line in lines for mark in self._marks_of_line(line)}
        has_old_lines = not all(line.get("identity") for line in lines)
        identities, ids = {line.get("identity") for line in lines}, {line["row_id"] for line in lines}
        digests = _digests_of_sources(run) if has_old_lines else {}
        data = job.settings.data
        for key in data.sources(EVAL if is_eval and data.eval else TRAIN):
            source = read_source(job, key, measure=None)
            is_unchanged = source.digest.partition("-")[0] == digests.get(key, "").partition("-")[0]
            if run.store.has(prepared_file(key)):
                source = as_prepared(job, source, run.store.read(prepared_file(key)))
            for item in source.items:
                if not (has_old_lines or item.identity in identities or item.id in ids):  # Hashing a row is slow.
                    continue
                marks: list[Mark] = [
                    (item.source, "identity", item.identity),
                    (item.source, "row_hash", row_hash(item.row)),
                ]
                if has_old_lines:
                    marks += self._further_marks(item, is_unchanged)
                for mark in wanted.intersection(marks):
                    self._items[mark].append(item)

    def item_of(self, line: Row) -> Item | None:
        """Of several rows that ask the same, the one with the line's very columns, or else with its id."""
        for mark in self._marks_of_line(line):
            if items := self._items.get(mark):
                return next((item for item in items if item.id == line["row_id"]), items[0])
        return None

    def _marks_of_line(self, line: Row) -> Iterator[Mark]:
        """The surest comes first."""
        source = line.get("source", "")
        yield source, "row_hash", line.get("row_hash")
        if line.get("identity"):
            yield source, "identity", line["identity"]
            return
        yield source, "place", line["row_id"]
        yield source, "prompt", identity_of(first_prompt(line), self._job.of(source).settings.system_prompt)
        yield source, "id", line["row_id"]

    def _further_marks(self, item: Item, is_unchanged: bool) -> Iterator[Mark]:
        job = self._job.of(item.source)
        if is_unchanged:
            yield item.source, "place", item.id
        for prompt in job.task.first_prompts(item.row).values():
            yield item.source, "prompt", identity_of(prompt, job.settings.system_prompt)
        if job.task.row_id(item.row):
            yield item.source, "id", item.id


def first_prompt(line: Row) -> list[Message]:
    """Of a sample line's first turn."""
    prompt = line["earlier"][0]["prompt"] if line.get("earlier") else line["prompt"]
    return list(line["prompt"][:prompt] if isinstance(prompt, int) else prompt)


def _digests_of_sources(run: SavedRun) -> dict[str, str]:
    with suppress(UsageError):
        if checkpoint := CheckpointStore(run.path).latest():
            return checkpoint.inputs
    return {}

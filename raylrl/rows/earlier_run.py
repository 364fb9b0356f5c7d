"""What the folder of a run tells of its rows, if it was stored before runs recorded which rows they train on."""

from functools import cached_property
from typing import cast

from raylrl.data.items import Split
from raylrl.rows.sources import Source
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.folder import DESCRIPTION, MASKED_BY_TYPE
from raylrl.store.inputs import content_and_count
from raylrl.store.saved_run import SavedRun

STEPS_READ = 100  # Samples can be very large, and further steps would tell little more.
RowName = tuple[str, str]
"""The `source` and the `id` of an item."""


class EarlierRun:
    def __init__(self, folder: str, checkpoint: Checkpoint) -> None:
        self._saved, self._inputs = SavedRun(folder), checkpoint.inputs
        self.rule = cast(Split, checkpoint.recorded_split or {"fraction": 0.0, "seed": None})

    @cached_property
    def counts(self) -> dict[str, int]:
        """Its `rows_train` and `rows_skipped`, if they are known. A resume keeps them, as it may end unsaved."""
        description = self._saved.description if self._saved.store.has(DESCRIPTION) else {}
        prefix = "earlier_" if MASKED_BY_TYPE in description else ""
        names = ("rows_train", "rows_skipped")
        return {name: description[prefix + name] for name in names if prefix + name in description}

    def valid_rows(self, source: Source) -> int | None:
        """How many of the source's rows were valid then. None for prepared rows, and for a set that it did not read."""
        if source.digest and source.key in self._inputs:
            return content_and_count(self._inputs[source.key])[1]
        return None

    def skipped_rows(self, source: Source) -> int:
        """How many of the source's rows it skipped, at the most."""
        rows, valid = len(source.items) + source.skipped, self.valid_rows(source)
        if valid is None:
            return self.counts.get("rows_skipped", rows)
        return max(rows - valid, 0)

    @cached_property
    def evaluated(self) -> set[RowName]:
        return self._sampled("eval/") | self._sampled("base/")

    @cached_property
    def trained(self) -> set[RowName]:
        """Some of the rows that it trained on."""
        return self._sampled("")

    def _sampled(self, kind: str) -> set[RowName]:
        rows = set()
        for step in self._saved.sampled_steps(kind)[-STEPS_READ:]:
            for line in self._saved.samples_at(step, kind):
                if "identity" not in line:  # Any other line is from a later resume, which ended before it saved.
                    rows.add((line.get("source", ""), line["row_id"]))
        return rows

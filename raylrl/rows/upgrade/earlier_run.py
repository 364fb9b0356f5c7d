"""Reads what the folder of a run of release 0.1.0 tells of the run's rows.

The folder has the number of rows that were valid. Its *sample files*, which hold sampled replies, also name some of the
rows that were trained on and evaluated.

A source is the valid rows of one `data.*` setting, as they are read today. "Then" is when that release read them.
"""

from functools import cached_property
from typing import cast

from raylrl.data.split_rule import Split
from raylrl.rows.sources import Source
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.folder import RUN_JSON_FILE
from raylrl.store.inputs import hash_and_valid_count
from raylrl.store.saved_run import SavedRun
from raylrl.store.upgrade import MASKED_BY_TYPE_KEY

MAX_STEPS_READ = 100
"""Sample files can be very large, and those of further steps would tell little more."""
COUNT_NAMES = ("rows_train", "rows_skipped")
EARLIER_PREFIX = "earlier_"
"""When a later release rewrites run.json, it keeps the earlier release's counts under names with this prefix."""

RowName = tuple[str, str]
"""How a sample file names a row: by the setting of its source (empty if sources have no names), and by its id."""


class EarlierRun:
    """A run whose last checkpoint does not record which rows the run trains on."""

    def __init__(self, folder: str, checkpoint: Checkpoint) -> None:
        self._saved_run = SavedRun(folder)
        self._inputs = checkpoint.inputs
        """By setting, the digests of what the run read. A source's digest ends in its number of valid rows."""
        self.rule = cast(Split, checkpoint.state.split or {"fraction": 0.0, "seed": None})
        """The rule by which the run held rows out. If the checkpoint has no rule, this one holds out no rows."""

    @cached_property
    def row_counts(self) -> dict[str, int]:
        """Returns `rows_train` and `rows_skipped` as they were then, as far as run.json has them."""
        if not self._saved_run.store.has(RUN_JSON_FILE):
            return {}
        description = self._saved_run.run_json
        is_rewritten = MASKED_BY_TYPE_KEY in description  # Only later releases write this key.
        counts = {}
        for name in COUNT_NAMES:
            key = EARLIER_PREFIX + name if is_rewritten else name
            if key in description:
                counts[name] = description[key]
        return counts

    def valid_count_then(self, source: Source) -> int | None:
        """Returns how many of the source's rows were valid then.

        Returns None for an evaluation set that the run did not read. It also does for rows that the task has prepared
        from raw data, as those have no digest.
        """
        if not source.rows_digest or source.setting_key not in self._inputs:
            return None
        _content_digest, valid_count = hash_and_valid_count(self._inputs[source.setting_key])
        return valid_count

    def max_skipped_count(self, source: Source) -> int:
        """Returns the most rows of the source that the run can have skipped."""
        row_count = len(source.items) + source.skipped_count
        valid_then = self.valid_count_then(source)
        if valid_then is None:
            return self.row_counts.get("rows_skipped", row_count)
        return max(row_count - valid_then, 0)

    @cached_property
    def evaluated_row_names(self) -> set[RowName]:
        """Returns the rows that the run's samples show it to have evaluated, before or after its warm-up."""
        return self._sampled_rows("eval/") | self._sampled_rows("base/")  # base/ is from before the warm-up.

    @cached_property
    def trained_row_names(self) -> set[RowName]:
        """Returns the rows that the run's samples show it to have trained on, which need not be all of them."""
        return self._sampled_rows(kind="")  # The samples of training lie in samples/ itself.

    def _sampled_rows(self, kind: str) -> set[RowName]:
        """Returns the rows in the last sample files of `kind`, which is a subfolder of samples/."""
        row_names = set()
        for step in self._saved_run.sampled_steps(kind)[-MAX_STEPS_READ:]:
            for line in self._saved_run.samples_at(step, kind):
                # Only later releases write "identity". Such a line is from a resume that ended before it saved a
                # checkpoint, and says nothing about release 0.1.0.
                if "identity" not in line:
                    row_names.add((line.get("source", ""), line["row_id"]))
        return row_names

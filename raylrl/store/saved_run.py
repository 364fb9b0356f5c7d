"""Reads the folder of a run or of an evaluation. `raylrl.load_run` returns the `SavedRun` that is defined here."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from raylrl.config.overrides import SettingsTree
from raylrl.errors import UsageError
from raylrl.filesystem import Store, absolute_place
from raylrl.records import Row
from raylrl.store.folder import METRICS_FILE, RUN_JSON_FILE, SETTINGS_FILE, samples_file, stored_settings
from raylrl.store.stored_command import StoredCommand

RUN_AT_STEP = re.compile(r"(?P<run>.+)@(?P<step>\d+|best|last|[a-z_]+-\d+)")
"""A run's folder, and after an @ either a step's number, "best", "last" or a checkpoint's name like `warmup-000003`."""
SAMPLE_FILE = re.compile(r"step-(?P<step>\d+)\.jsonl")


def parse_run_and_step(text: str) -> tuple[str, str | None]:
    """Returns the absolute folder and the step in a text like RUN@STEP. Without an @STEP, the step is None."""
    match = RUN_AT_STEP.fullmatch(text)
    if not match:
        return absolute_place(text), None
    return absolute_place(match["run"]), match["step"]


@dataclass(frozen=True)
class SavedRun:
    """A run as it lies in its folder or bucket. Each property is read anew, so it follows a run that is still going."""

    path: str

    @staticmethod
    def open(place: str | Path) -> "SavedRun":
        """Returns the run in `place`. Raises if there is none."""
        path = absolute_place(str(place))
        if not stored_settings(path):
            raise UsageError(f"{path} holds no run: it has no run.json and config.yaml that can be read.")
        return SavedRun(path)

    def __str__(self) -> str:
        return self.path

    def __fspath__(self) -> str:
        return self.path

    @cached_property
    def store(self) -> Store:
        """Returns the store through which the run's files are listed and read."""
        return Store(self.path)

    @property
    def settings(self) -> SettingsTree:
        """Returns the content of config.yaml, which has every setting of the run."""
        return stored_settings(self.path)

    @property
    def run_json(self) -> Row:
        """Returns the content of run.json, which has such facts as the numbers of rows and of steps."""
        return dict(json.loads(self.store.read(RUN_JSON_FILE)))

    @property
    def metrics(self) -> list[Row]:
        """Returns a flat row of metrics for each step and for each evaluation."""
        if not self.store.has(METRICS_FILE):
            return []
        return self._read_lines(METRICS_FILE)

    @property
    def samples(self) -> list[Row]:
        """Returns a row for each reply that was sampled in training."""
        return self._all_samples(kind="")

    @property
    def eval_samples(self) -> list[Row]:
        """Returns a row for each reply that was sampled in an evaluation."""
        return self._all_samples(kind="eval/")

    def sampled_steps(self, kind: str = "") -> list[int]:
        """Returns the steps that have a sample file, in order.

        `kind` is empty for training, "eval/" for evaluations, and "base/" for the evaluation before the warm-up.
        """
        steps = []
        for name in self.store.file_sizes(f"samples/{kind}".rstrip("/")):
            match = SAMPLE_FILE.fullmatch(name)
            if match:
                steps.append(int(match["step"]))
        return sorted(steps)

    def samples_at(self, step: int, kind: str = "") -> list[Row]:
        """Returns a row for each reply of one step. `kind` is as in `sampled_steps`."""
        return self._read_lines(samples_file(step, kind))

    def stored_command(self) -> StoredCommand:
        """Returns the run's stored settings, in the form in which a later command that builds on the run takes them."""
        return StoredCommand(
            self.path, run_json=self.store.read(RUN_JSON_FILE), config_yaml=self.store.read(SETTINGS_FILE)
        )

    def trust(self) -> None:
        """Lets later commands run the code and call the servers that this run names, as `raylrl trust` does."""
        self.stored_command().trust()

    def _all_samples(self, kind: str) -> list[Row]:
        samples = []
        for step in self.sampled_steps(kind):
            samples.extend(self.samples_at(step, kind))
        return samples

    def _read_lines(self, name: str) -> list[Row]:
        """Returns the rows of a JSONL file. A last line with no line break is still being written, and is left out."""
        *whole_lines, _unfinished_line = self.store.read(name).split(b"\n")
        return [json.loads(line) for line in whole_lines]

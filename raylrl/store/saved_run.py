"""A run or an evaluation as it lies in its folder, for reading."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from raylrl.config.overrides import Tree
from raylrl.errors import UsageError
from raylrl.filesystem import Store, absolute
from raylrl.records import Row
from raylrl.store.folder import DESCRIPTION, METRICS, SETTINGS, samples_file, stored_settings
from raylrl.store.stored_command import StoredCommand

AT_STEP = re.compile(r"(?P<run>.+)@(?P<step>\d+|best|last|[a-z_]+-\d+)")
SAMPLE_FILE = re.compile(r"step-(\d+)\.jsonl")


def run_and_step(text: str) -> tuple[str, str | None]:
    """The parts of RUN@STEP."""
    match = AT_STEP.fullmatch(text)
    return (absolute(match["run"]), match["step"]) if match else (absolute(text), None)


@dataclass(frozen=True)
class SavedRun:
    """Each property is read anew, so it follows a run that is still going."""

    path: str

    @staticmethod
    def open(place: str | Path) -> "SavedRun":
        if not stored_settings(path := absolute(str(place))):
            raise UsageError(f"{path} holds no run: it has no run.json and config.yaml that can be read.")
        return SavedRun(path)

    def __str__(self) -> str:
        return self.path

    def __fspath__(self) -> str:
        return self.path

    @cached_property
    def store(self) -> Store:
        return Store(self.path)

    @property
    def settings(self) -> Tree:
        return stored_settings(self.path)

    @property
    def metrics(self) -> list[Row]:
        """A flat row for each step and for each evaluation."""
        return self._lines(METRICS) if self.store.has(METRICS) else []

    @property
    def samples(self) -> list[Row]:
        """A row for each reply in training."""
        return [line for step in self.sampled_steps() for line in self.samples_at(step)]

    @property
    def eval_samples(self) -> list[Row]:
        return [line for step in self.sampled_steps("eval/") for line in self.samples_at(step, "eval/")]

    def sampled_steps(self, kind: str = "") -> list[int]:
        files = filter(None, map(SAMPLE_FILE.fullmatch, self.store.sizes(f"samples/{kind}".rstrip("/"))))
        return sorted(int(it[1]) for it in files)

    def samples_at(self, step: int, kind: str = "") -> list[Row]:
        return self._lines(samples_file(step, kind))

    @property
    def description(self) -> Row:
        return dict(json.loads(self.store.read(DESCRIPTION)))

    def command(self) -> StoredCommand:
        return StoredCommand(self.path, self.store.read(DESCRIPTION), self.store.read(SETTINGS))

    def trust(self) -> None:
        """`raylrl trust`: later commands may run the code that this run's settings name, and call their servers."""
        self.command().trust()

    def _lines(self, name: str) -> list[Row]:
        """A last line with no end is still being written."""
        return [json.loads(it) for it in self.store.read(name).split(b"\n")[:-1]]

"""A run or an evaluation as it lies in its folder, for reading."""

import glob
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from raylrl.config.overrides import Tree
from raylrl.errors import UsageError
from raylrl.filesystem import Store, absolute
from raylrl.records import Row
from raylrl.store.folder import METRICS, samples_file, stored_settings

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
        return dict(json.loads(self.store.read("run.json")))

    def asked(self) -> Tree:
        """What its user set, for a command in any working directory. A run of 0.1.0 kept only the resolved settings."""
        description = self.description
        if "asked" not in description:
            return self.settings
        asked, began_in = description["asked"] | {"profile": self.settings["profile"]}, Path(description["directory"])
        return dict(asked if began_in == Path.cwd() else _seen_from_elsewhere(asked, began_in))

    def _lines(self, name: str) -> list[Row]:
        """A last line with no end is still being written."""
        return [json.loads(it) for it in self.store.read(name).split(b"\n")[:-1]]


def _seen_from_elsewhere(value: Any, folder: Path) -> Any:
    """With each relative path that leads to something in `folder` made absolute."""
    if isinstance(value, dict):
        return {key: _seen_from_elsewhere(it, folder) for key, it in value.items()}
    if isinstance(value, list):
        return [_seen_from_elsewhere(it, folder) for it in value]
    if not isinstance(value, str) or "\n" in value:
        return value

    def located(part: str) -> str:
        file = part.strip().partition(":")[0]  # A function's name or a sheet's may follow.
        found = glob.iglob(file, root_dir=folder, recursive=True)  # noqa: PTH207 (pathlib's refuses much text)
        return str(folder / part.strip()) if re.search(r"[./]", file) and next(found, None) else part

    return ",".join(map(located, value.split(",")))

"""The files in a run's folder: their names, and how the driver writes them. docs/run-folder.md gives their formats.

The driver is the process that commands the run, and a learner is the group of processes that trains one model. A job is
the run's task together with its resolved settings, and a source is one file, folder or data set of rows.
"""

import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import yaml

from raylrl.config.kinds import SchemasBySource
from raylrl.config.overrides import SettingsTree
from raylrl.config.secrets import mask_secrets
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import StorageError, UsageError
from raylrl.filesystem import Store, absolute_place, as_storage_errors, flush_to_disk, join_path, write_atomically
from raylrl.records import SET_ASIDE_COUNTER, Episode
from raylrl.store.json_lines import json_line
from raylrl.store.samples import reply_fields, row_fields
from raylrl.store.trust import record_trust
from raylrl.store.upgrade import MASKED_BY_TYPE_KEY
from raylrl.tasks.job import Job

FORMAT = 1
"""The version of the folder's format, which run.json records."""
RUN_JSON_FILE = "run.json"
SETTINGS_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
TIMELINE_FILE = "timeline.json"
REPORT_FILE = "report.html"
WANDB_STATE_FILE = "wandb.json"
PAIRS_FILE = "stages/pairs.jsonl"
"""The preference pairs on which the run trains its reward model."""
WARMUP_EXPORT_FOLDER = "stages/sft"
"""The folder of the policies' weights after the warm-up."""

APPENDED_FILES = (METRICS_FILE, TIMELINE_FILE)
TIMELINE_OPENING = "[\n"
"""The timeline is in Chrome's trace format, which allows a list that is never closed. So a run can append events."""
FILE_SUFFIX = re.compile(r"\.\w{1,8}\Z", re.ASCII)
CONTENT_HASH_DIGITS = 20


class RunFolder:
    """Writes the driver's files. What the disk refuses stays in a backlog, and is written later in the same order."""

    def __init__(self, path: Path, place: str | None = None) -> None:
        """`path` is the local folder in which the driver writes.

        `place` is the path or URL at which learners write weights. It differs from `path` if the run is in a bucket.
        """
        self.path = path
        weights_place = place or path
        self.final_export_folder = join_path(weights_place, "final")
        """The folder for the trained models at the end of the run."""
        self.stages_folder = join_path(weights_place, "stages")
        """The folder for what the stages before RL produce: the SFT warm-up, and the training of a reward model."""
        self.warmup_export_folder = join_path(weights_place, WARMUP_EXPORT_FOLDER)
        self._backlog: deque[tuple[str, bytes]] = deque()
        """The name and content of each write that is still to be made."""
        self._unflushed: set[Path] = set()
        """The files that have been written since the last `flush`."""

    def write_settings(
        self,
        settings: Settings,
        metadata: Mapping[str, Any],
        asked: SettingsTree | None = None,
        sources: SchemasBySource | None = None,
    ) -> None:
        """Writes run.json and config.yaml without their secrets, and records that this user trusts them.

        These files may name code, which a later command runs only if the files are trusted.

        `asked` has only the settings that the user gave, for later commands that name nothing but this folder.
        `sources` has the settings class of each named source, whose types say which settings are secret. `metadata`
        has further entries for run.json.
        """
        settings_type = type(settings)
        # `MASKED_BY_TYPE_KEY` tells later readers that only secret settings were masked. Release 0.1.0 masked more.
        description = {"format": FORMAT, **metadata, MASKED_BY_TYPE_KEY: True}
        if asked is not None:
            description["asked"] = mask_secrets(asked, settings_type, sources)
            description["directory"] = str(Path.cwd())
        config = mask_secrets(settings.model_dump(mode="json"), settings_type, sources)
        # `verdicts` is the folder that caches the judges' answers. If it is this run's own, it is not stored, so that a
        # new run that is made from this config.yaml gets a cache in its own folder.
        if settings.verdicts == str(self.path / "verdicts"):
            config["verdicts"] = None
        files = {
            RUN_JSON_FILE: (json.dumps(description, indent=1, default=str) + "\n").encode(),
            SETTINGS_FILE: yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode(),
        }
        try:
            record_trust(files.values())
        except StorageError as error:
            say(f"{error} A command that takes code from this run will ask for `raylrl trust`.")
        for name, content in files.items():
            self.add(name, content)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Appends one line to metrics.jsonl."""
        self.add(METRICS_FILE, json_line(metrics))

    def add_events(self, events: Iterable[str]) -> None:
        """Appends trace events, each already written as text, to timeline.json."""
        opening = "" if self._has_begun_timeline() else TIMELINE_OPENING
        self.add(TIMELINE_FILE, opening + "".join(events))

    def add_samples(self, step: int, episodes: Sequence[Episode], kind: Literal["", "eval", "base"] = "") -> None:
        """Writes a step's sample file, with a line for each reply. An episode is all that one row produced.

        `kind` is empty for training, "eval" for an evaluation, and "base" for the evaluation before the warm-up. The
        episodes that were set aside (left out because their rollout failed) are listed in a second file, with causes.
        """
        lines = []
        for episode in episodes:
            fields_of_row = row_fields(episode)
            for reply in episode.replies:
                info = {key: self._with_bytes_in_file(key, value) for key, value in reply.info.items()}
                fields_of_reply = reply_fields(step, episode, reply)
                lines.append(json_line(fields_of_reply | fields_of_row | {"info": info}))
        self.add(samples_file(step, kind), "".join(lines))

        set_aside_lines = []
        for episode in episodes:
            if episode.counts[SET_ASIDE_COUNTER]:
                fields = {
                    "step": step,
                    "row_id": episode.row_id,
                    "episode_id": episode.id,
                    "cause": episode.abort_reason,
                }
                set_aside_lines.append(json_line(fields))
        if set_aside_lines:
            self.add(samples_file(step, kind, "set-aside"), "".join(set_aside_lines))

    def add_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Writes the reward model's training pairs, each a chosen text and a rejected text."""
        lines = [json_line({"chosen": chosen, "rejected": rejected}) for chosen, rejected in pairs]
        self.add(PAIRS_FILE, "".join(lines))

    def read_pairs(self) -> list[tuple[str, str]]:
        """Returns the pairs that `add_pairs` wrote, or an empty list if it has not written any."""
        file = self.path / PAIRS_FILE
        if not file.exists():
            return []
        pairs = []
        for line in file.read_bytes().splitlines():
            pair = json.loads(line)
            pairs.append((pair["chosen"], pair["rejected"]))
        return pairs

    def add(self, name: str, content: str | bytes) -> None:
        """Writes to the named file now if the disk allows, and otherwise later.

        The content is appended to the metrics and the timeline. Any other file is replaced, and appears whole.
        """
        if isinstance(content, str):
            content = content.encode()
        self._backlog.append((name, content))
        with suppress(StorageError):
            self.write_backlog()

    def write_backlog(self) -> None:
        """Makes every waiting write. If a write fails, it stays in the backlog, and `StorageError` is raised."""
        while self._backlog:
            name, content = self._backlog[0]
            file = self.path / name
            with as_storage_errors("write to", self.path):
                file.parent.mkdir(parents=True, exist_ok=True)
                if name in APPENDED_FILES:
                    _append_all_or_nothing(file, content)
                else:
                    write_atomically(file, content)
            self._backlog.popleft()
            self._unflushed.add(file)

    def flush(self) -> None:
        """Makes what has been written outlast a crash of this machine. Any thread may call this."""
        for file in self._unflushed.copy():
            self._unflushed.discard(file)
            with as_storage_errors("write to", self.path), suppress(FileNotFoundError):
                flush_to_disk(file)

    def _has_begun_timeline(self) -> bool:
        file = self.path / TIMELINE_FILE
        if file.exists() and file.stat().st_size > 0:
            return True
        return any(name == TIMELINE_FILE for name, _content in self._backlog)

    def _with_bytes_in_file(self, key: object, value: Any) -> Any:
        """Returns what a sample's line shows for one entry of a reply's `info`.

        Bytes are written to a file that is named by its content, and the file's path is returned. The file gets the
        suffix of the key, if that is like `chart.png`. Any other value is returned as it is.
        """
        if not isinstance(value, bytes):
            return value
        suffix_match = FILE_SUFFIX.search(str(key))
        suffix = suffix_match.group() if suffix_match else ""
        content_hash = hashlib.sha256(value).hexdigest()[:CONTENT_HASH_DIGITS]
        name = f"samples/files/{content_hash}{suffix}"
        self.add(name, value)
        return name


def settings_types_by_source(job: Job) -> SchemasBySource:
    """Returns the settings class of each named source's task. Its types say which of a source's settings are secret."""
    return {key: spec.code.load().settings_type for key, spec in job.spec.sources.items()}


def mask_job_secrets(job: Job, tree: SettingsTree) -> SettingsTree:
    """Returns `tree`, which has some or all of the job's settings, with its secrets masked."""
    return mask_secrets(tree, type(job.settings), settings_types_by_source(job))


def samples_file(step: int, *folders: str) -> str:
    """Returns the name of a step's sample file, such as `samples/eval/step-000002.jsonl`.

    `folders` are the subfolders of samples/ that lead to the file. An empty string among them is ignored.
    """
    return str(PurePosixPath("samples", *folders, f"step-{step:06}.jsonl"))


def prepared_rows_file(source: str) -> str:
    """Returns the name of the file in which a run keeps the rows that it prepared from a source like `data.train`."""
    return f"rows/{source.removeprefix('data.')}.json"


def stored_settings(output: str) -> dict[str, Any]:
    """Returns the content of config.yaml in the folder `output`, or an empty dictionary if the folder holds no run."""
    with suppress(UsageError, yaml.YAMLError):
        store = Store(absolute_place(output))
        if store.has(RUN_JSON_FILE):
            settings = yaml.safe_load(store.read(SETTINGS_FILE))
            if isinstance(settings, dict):
                return settings
    return {}


def _append_all_or_nothing(file: Path, content: bytes) -> None:
    """Appends `content` to the file. If that fails part of the way, the file is cut back to its earlier size."""
    size_before = file.stat().st_size if file.exists() else 0
    try:
        with file.open("ab") as stream:
            stream.write(content)
    except OSError:
        os.truncate(file, size_before)
        raise

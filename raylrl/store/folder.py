"""The run folder: the files in it. docs/run-folder.md gives the format."""

import hashlib
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import yaml

from raylrl.config.kinds import SourceTypes
from raylrl.config.overrides import Tree
from raylrl.config.secrets import without_secrets
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.conversation.types import Message
from raylrl.errors import StorageError, UsageError
from raylrl.filesystem import Store, absolute, flush_to_disk, join_path, storage_errors, write_whole
from raylrl.list_table import common_length
from raylrl.records import SET_ASIDE, Episode, Reply, Row, digest
from raylrl.store.trust import record_trust
from raylrl.tasks.job import Job

FORMAT = 1
METRICS, PAIRS, SETTINGS = "metrics.jsonl", "stages/pairs.jsonl", "config.yaml"
DESCRIPTION = "run.json"
MASKED_BY_TYPE = "masked_by_type"  # In a description that lacks it, any text may have been masked.
TIMELINE, WARMED_UP = "timeline.json", "stages/sft"
PAGE, WANDB_STATE = "report.html", "wandb.json"
TIMELINE_OPENING = "[\n"  # The trace format allows a list that is never closed, so a run can append to it.
MAX_COLUMN_CHARACTERS = 200  # A row's larger columns stay out of its samples.
_ENCODER = json.JSONEncoder(default=str)


class RunFolder:
    """What the disk does not take now stays in a backlog, and is written in its order later."""

    def __init__(self, path: Path, place: str | None = None) -> None:
        """The driver writes in `path`. Learners write in `place`, which differs if that is a bucket."""
        self.path = path
        self.final, self.stages = join_path(place or path, "final"), join_path(place or path, "stages")
        self.warmed_up = join_path(place or path, WARMED_UP)
        self._backlog: deque[tuple[str, bytes]] = deque()
        self._unflushed: set[Path] = set()

    def write_settings(
        self,
        settings: Settings,
        metadata: Mapping[str, Any],
        asked: Tree | None = None,
        sources: SourceTypes | None = None,
    ) -> None:
        """`asked` has the user's own settings, for commands that name only this folder."""
        description = {"format": FORMAT, **metadata, MASKED_BY_TYPE: True}
        if asked is not None:
            description |= {"asked": without_secrets(asked, type(settings), sources), "directory": str(Path.cwd())}
        config = without_secrets(settings.model_dump(mode="json"), type(settings), sources)
        if settings.verdicts == str(self.path / "verdicts"):  # A run made from this file keeps its own.
            config["verdicts"] = None
        files = {
            DESCRIPTION: (json.dumps(description, indent=1, default=str) + "\n").encode(),
            SETTINGS: yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode(),
        }
        try:
            record_trust(files.values())
        except StorageError as error:
            say(f"{error} A command that takes code from this run will ask for `raylrl trust`.")
        for name, content in files.items():
            self.add(name, content)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.add(METRICS, json_line(metrics))

    def add_events(self, events: Iterable[str]) -> None:
        is_begun = (self.path / TIMELINE).exists() and (self.path / TIMELINE).stat().st_size
        is_begun = is_begun or any(name == TIMELINE for name, _ in self._backlog)
        self.add(TIMELINE, ("" if is_begun else TIMELINE_OPENING) + "".join(events))

    def add_samples(self, step: int, episodes: Sequence[Episode], kind: Literal["", "eval", "base"] = "") -> None:
        samples = (
            sample_line(step, episode, reply)
            | row
            | {"info": {key: self._kept(key, it) for key, it in reply.info.items()}}
            for episode, row in zip(episodes, map(_of_the_row, episodes), strict=True)
            for reply in episode.replies
        )
        self.add(samples_file(step, kind), "".join(map(json_line, samples)))
        if failed := [it for it in episodes if it.counts[SET_ASIDE]]:
            lines = ({"step": step, "row_id": it.row_id, "episode_id": it.id, "cause": it.failure} for it in failed)
            self.add(samples_file(step, kind, "set-aside"), "".join(map(json_line, lines)))

    def add_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.add(PAIRS, "".join(json_line({"chosen": chosen, "rejected": rejected}) for chosen, rejected in pairs))

    def pairs(self) -> list[tuple[str, str]]:
        """The reward model's training pairs. Empty until they are added."""
        lines = (self.path / PAIRS).read_bytes().splitlines() if (self.path / PAIRS).exists() else []
        return [(it["chosen"], it["rejected"]) for it in map(json.loads, lines)]

    def add(self, name: str, content: str | bytes) -> None:
        """The metrics and the timeline are appended to. Any other file appears whole."""
        self._backlog.append((name, content.encode() if isinstance(content, str) else content))
        with suppress(StorageError):
            self.write_backlog()

    def write_backlog(self) -> None:
        while self._backlog:
            name, content = self._backlog[0]
            with storage_errors("write to", self.path):
                (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (_append if name in (METRICS, TIMELINE) else write_whole)(file, content)
            self._backlog.popleft()
            self._unflushed.add(file)

    def flush(self) -> None:
        """What has been written then outlasts a crash of this machine. Any thread may call it."""
        for file in self._unflushed.copy():
            self._unflushed.discard(file)
            with storage_errors("write to", self.path), suppress(FileNotFoundError):
                flush_to_disk(file)

    def _kept(self, key: object, value: Any) -> Any:
        """Bytes go to a file, named by its content, and its path takes their place."""
        if not isinstance(value, bytes):
            return value
        suffix = re.search(r"\.\w{1,8}\Z", str(key), re.ASCII)
        name = f"samples/files/{hashlib.sha256(value).hexdigest()[:20]}{suffix[0] if suffix else ''}"
        self.add(name, value)
        return name


def source_types(job: Job) -> SourceTypes:
    """A source may have a task of its own, whose settings' types say which of them are secrets."""
    return {key: spec.code.load().settings_type for key, spec in job.spec.sources.items()}


def storable(job: Job, tree: Tree) -> Tree:
    """Some of the job's settings, without their secrets."""
    return without_secrets(tree, type(job.settings), source_types(job))


def samples_file(step: int, *folders: str) -> str:
    return str(PurePosixPath("samples", *folders, f"step-{step:06}.jsonl"))


def prepared_file(source: str) -> str:
    """Where a run keeps the rows that it prepared from the source with this key."""
    return f"rows/{source.removeprefix('data.')}.json"


def stored_settings(output: str) -> dict[str, Any]:
    """The settings of the run in `output`. Empty if there is none."""
    with suppress(UsageError, yaml.YAMLError):
        store = Store(absolute(output))
        if store.has(DESCRIPTION) and isinstance(settings := yaml.safe_load(store.read(SETTINGS)), dict):
            return settings
    return {}


def row_hash(row: Row) -> str:
    """Names a row by its content, in any file."""
    return digest(json_line(row))[:16]


def _of_the_row(episode: Episode) -> dict[str, Any]:
    small = {name: cell for name, cell in episode.row.items() if len(str(cell)) <= MAX_COLUMN_CHARACTERS}
    return {"source": episode.source, "identity": episode.identity, "row_hash": row_hash(episode.row), "columns": small}


def sample_line(step: int, episode: Episode, reply: Reply) -> dict[str, Any]:
    return {
        "step": step,
        "row_id": episode.row_id,
        "episode_id": episode.id,
        "id": reply.id,
        "model": reply.model,
        "group": reply.group,
        "parent": reply.parent,
        "prompt": reply.prompt,
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "tokens": reply.sampled_tokens,
        **_tokens_of(reply),
        "ending": reply.ending,
        "earlier": _earlier_turns(reply),
        "reward": reply.reward,
        "parts": reply.metrics,
        "credit": reply.credit,
        "advantage": reply.advantage,
        "versions": reply.versions,
        "version_starts": reply.version_starts,
        "verdict": reply.verdict,
        "judge_failure": reply.judge_failure,
        "failure": reply.failure,
        "dropped": reply.dropped,
    }


def _earlier_turns(last: Reply) -> list[dict[str, Any]]:
    """A prompt is a number of the last turn's messages, or else what follows those `kept` of the turn before."""
    described = []
    before: list[Message] = []
    for turn in last.earlier:
        prompt = turn.prompt
        line: dict[str, Any] = {"id": turn.id, "parent": turn.parent, "prompt": prompt}
        if prompt == last.prompt[: len(prompt)]:
            line["prompt"] = len(prompt)
        elif kept := common_length(prompt, before):
            line |= {"kept": kept, "prompt": prompt[kept:]}
        line |= {"text": turn.text, "finish_reason": turn.finish_reason, "tokens": len(turn.token_ids)}
        described.append(line | {"versions": turn.versions} | _tokens_of(turn))
        before = prompt
    return described


def _tokens_of(turn: Reply) -> dict[str, list[int]]:
    """`added_ids` are those that came between the turn before and this one, such as a tool's result."""
    tokens = {"token_ids": turn.token_ids}
    if turn.earlier:
        before = turn.earlier[-1].prompt_ids + turn.earlier[-1].token_ids
        if turn.prompt_ids[: len(before)] == before:
            tokens["added_ids"] = turn.prompt_ids[len(before) :]
    return tokens


def json_line(value: Any) -> str:
    """Strict JSON, which has no NaN. It is ASCII, so no reader splits a line at a Unicode separator."""
    return _ENCODER.encode(_plain(value)) + "\n"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int)):  # Most values are, and the check for a mapping is slow.
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(it) for it in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append(file: Path, content: bytes) -> None:
    """Appends all of `content`, or none of it."""
    size = file.stat().st_size if file.exists() else 0
    try:
        with file.open("ab") as stream:
            stream.write(content)
    except OSError:
        os.truncate(file, size)
        raise

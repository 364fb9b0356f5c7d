"""The run folder: the files in it. docs/run-folder.md gives the format."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml

from raylrl.config.secrets import without_secrets
from raylrl.config.settings import Settings
from raylrl.records import Episode, Reply
from raylrl.storage import within

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path, settings: Settings, facts: Mapping[str, Any], place: str | None = None) -> None:
        """The driver writes in `path`. Learners write in `place`, which differs if that is a bucket."""
        self.path = path
        self.final, self.stages = within(place or path, "final"), within(place or path, "stages")
        (path / "samples").mkdir(parents=True)
        (path / "run.json").write_text(json.dumps({"format": FORMAT, **facts}, indent=1) + "\n", "utf-8")
        config = without_secrets(settings.model_dump(mode="json"))
        (path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")

    def add_metrics(self, figures: Mapping[str, Any]) -> None:
        _append(self.path / "metrics.jsonl", [figures])

    def add_samples(self, step: int, episodes: Sequence[Episode], kind: Literal["", "eval", "base"] = "") -> None:
        samples = (
            _sample(step, episode, reply) | {"info": {key: self._kept(key, it) for key, it in reply.info.items()}}
            for episode in episodes
            for reply in episode.replies
        )
        _append(self.path / "samples" / kind / f"step-{step:06}.jsonl", samples)

    def add_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        _append(
            self.path / "stages/pairs.jsonl", ({"chosen": chosen, "rejected": rejected} for chosen, rejected in pairs)
        )

    def _kept(self, key: object, value: Any) -> Any:
        """Bytes go to a file, named by its content, and its path takes their place."""
        if not isinstance(value, bytes):
            return value
        suffix = re.search(r"\.\w{1,8}\Z", str(key), re.ASCII)
        name = f"samples/files/{hashlib.sha256(value).hexdigest()[:20]}{suffix[0] if suffix else ''}"
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_bytes(value)
        return name


def _sample(step: int, episode: Episode, reply: Reply) -> dict[str, Any]:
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
        "tokens": len(reply.token_ids),
        "reward": reply.reward,
        "parts": reply.metrics,
        "credit": reply.credit,
        "advantage": reply.advantage,
        "versions": reply.versions,
        "verdict": reply.verdict,
        "judge_failure": reply.judge_failure,
        "dropped": reply.dropped,
    }


def json_line(value: Any) -> str:
    """Strict JSON, which has no NaN. It is ASCII, so no reader splits a line at a Unicode separator."""
    return json.dumps(_plain(value), default=str) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(it) for it in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append(file: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("a", encoding="utf-8") as stream:
        stream.write("".join(map(json_line, lines)))

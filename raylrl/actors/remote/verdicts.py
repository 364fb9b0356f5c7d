"""Verdicts that have been paid for, in a file that only grows. Memory holds just where each one is."""

import errno
import json
from pathlib import Path

from raylrl.errors import RunError, UsageError
from raylrl.records import Completion

FORMAT = 1


class VerdictFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}
        try:
            self._index()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"Cannot read the verdicts in {path}: {error.strerror}.") from None

    def get(self, key: str) -> list[Completion] | None:
        if key not in self._offsets:
            return None
        with self._path.open("rb") as stream:
            stream.seek(self._offsets[key])
            return [Completion(it["finish_reason"], text=it["text"]) for it in json.loads(stream.readline())["answers"]]

    def add(self, key: str, completions: list[Completion]) -> None:
        answers = [{"text": it.text, "finish_reason": it.finish_reason} for it in completions]
        line = json.dumps({"format": FORMAT, "key": key, "answers": answers}).encode() + b"\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+", buffering=0) as stream:  # One write, so that another run's cannot split it.
                is_open_ended = stream.tell() and stream.seek(-1, 2) >= 0 and stream.read(1) != b"\n"
                content = b"\n" + line if is_open_ended else line
                if stream.write(content) == len(content):
                    self._offsets[key] = stream.tell() - len(line)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk costs only the verdict's reuse.
                raise RunError(f"Cannot keep a verdict in {self._path}: {error.strerror}.") from None

    def _index(self) -> None:
        with self._path.open("rb") as stream:
            offset = 0
            for line in stream:
                try:
                    entry = json.loads(line)
                    version, key = entry["format"], entry["key"]
                except (ValueError, KeyError, TypeError):  # A crash cut it short. It is bought again.
                    pass
                else:
                    if version != FORMAT:
                        raise UsageError(f"{self._path} is in format {version}. Read it with a newer raylrl.")
                    self._offsets[key] = offset
                offset += len(line)

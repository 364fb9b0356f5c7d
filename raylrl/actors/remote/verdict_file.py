"""The file that caches a remote judge's verdicts (its answers), so that each is paid for once, even across runs.

Each line is one JSON object: {"format": 1, "key": ..., "answers": [{"text": ..., "finish_reason": ...}, ...]}. The key
identifies the judge and the question. Lines are only ever appended, and several runs may append at once.
"""

import errno
import json
import os
from pathlib import Path
from typing import BinaryIO

from raylrl.errors import RunError, UsageError
from raylrl.records import Completion

VERDICTS_FORMAT = 1
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class VerdictFile:
    """A mapping from a key to the judge's answers. Memory holds only where in the file each line starts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset_by_key: dict[str, int] = {}
        try:
            self._read_offsets()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"Cannot read the verdicts in {path}: {error.strerror}.") from None

    def get(self, key: str) -> list[Completion] | None:
        """Returns the answers that are stored under `key`, or None."""
        if key not in self._offset_by_key:
            return None
        with self._path.open("rb") as stream:
            stream.seek(self._offset_by_key[key])
            entry = json.loads(stream.readline())
        return [Completion(answer["finish_reason"], text=answer["text"]) for answer in entry["answers"]]

    def __setitem__(self, key: str, completions: list[Completion]) -> None:
        """Appends the answers. If the disk is full they are dropped, and the judge will be asked again."""
        answers = [{"text": completion.text, "finish_reason": completion.finish_reason} for completion in completions]
        line = json.dumps({"format": VERDICTS_FORMAT, "key": key, "answers": answers}).encode() + b"\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Without a buffer the line goes in one write, which another run's write cannot split.
            with self._path.open("ab+", buffering=0) as stream:
                content = line
                if _ends_within_a_line(stream):
                    content = b"\n" + line
                bytes_written = stream.write(content)
                if bytes_written == len(content):  # A full disk can cut a write short without an error.
                    self._offset_by_key[key] = stream.tell() - len(line)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRORS:
                raise RunError(f"Cannot keep a verdict in {self._path}: {error.strerror}.") from None

    def _read_offsets(self) -> None:
        with self._path.open("rb") as stream:
            offset = 0
            for line in stream:
                key = self._key_of(line)
                if key is not None:
                    self._offset_by_key[key] = offset
                offset += len(line)

    def _key_of(self, line: bytes) -> str | None:
        """Returns the line's key, or None if a crash cut the line short. The judge is then asked again."""
        try:
            entry = json.loads(line)
            line_format = entry["format"]
            key: str = entry["key"]
        except (ValueError, KeyError, TypeError):
            return None
        if line_format != VERDICTS_FORMAT:
            raise UsageError(f"{self._path} is in format {line_format}. Read it with a newer raylrl.")
        return key


def _ends_within_a_line(stream: BinaryIO) -> bool:
    """Returns whether the last line lacks its newline, as after a crash. `stream` must be at the end of its file."""
    if stream.tell() == 0:
        return False
    stream.seek(-1, os.SEEK_END)
    return stream.read(1) != b"\n"

"""What was computed from rows, kept for later commands. A cache that cannot be read or written costs only time."""

import json
import os
import pickle
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from raylrl.console import recorded, say
from raylrl.data.sequences import CHUNK_BYTES, memory_mapped
from raylrl.errors import UsageError
from raylrl.filesystem import write_whole
from raylrl.models.files import private_folder

T = TypeVar("T")
FOLDER = "rows"
MAX_BYTES = 20 * 10**9
MAX_UNUSED_S = 14 * 24 * 3600


def cached(key: str | None, compute: Callable[[], T], *, keeps: Callable[[T], bool] = lambda _: True) -> T:
    """What `compute` returns and says, from the cache if it is there. With no `key`, the cache is not used.

    `keeps` may refuse a new value, as its inputs may have changed since `key` was made.
    """
    if key is None:
        return compute()
    value: T
    if found := _load(key):
        value, lines = found
        for line in lines:
            say(line)
        return value
    with recorded() as lines:
        value = compute()
    if keeps(value):
        with suppress(OSError):
            _store(key, (value, lines))
    return value


def _store(key: str, value: object) -> None:
    """The file has a line with each part's size and checksum, and then the parts: a pickle and its buffers."""
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, 5, buffer_callback=buffers.append)), *(it.raw() for it in buffers)]
    folder, size = private_folder(FOLDER), sum(map(len, parts))
    if size <= MAX_BYTES:
        _prune(folder, MAX_BYTES - size)
        if size < shutil.disk_usage(folder).free / 2:  # Checkpoints may need the same disk.
            header = json.dumps([(len(it), zlib.crc32(it)) for it in parts]) + "\n"
            write_whole(folder / key, header.encode(), *parts)


def _load(key: str) -> Any:
    """None if it is missing or damaged. Buffers are copied, as a mapped file that NFS loses would end the process."""
    try:
        with (file := private_folder(FOLDER) / key).open("rb") as stream:
            if os.fstat(stream.fileno()).st_uid != os.getuid():  # A pickle can run code.
                return None
            header = [(int(size), checksum) for size, checksum in json.loads(stream.readline(CHUNK_BYTES))]
            rest = memoryview(memory_mapped(iter(partial(stream.read, CHUNK_BYTES), b"")))
    except (OSError, ValueError, TypeError, UsageError):
        return None
    parts = []
    for size, checksum in header:
        parts.append(rest[:size])
        if zlib.crc32(parts[-1]) != checksum:
            return None
        rest = rest[size:]
    with suppress(OSError):
        os.utime(file)
    return pickle.loads(parts[0], buffers=parts[1:])


def _prune(folder: Path, max_bytes: int) -> None:
    """The least recently used files go first. That includes any that a killed command left half written."""
    files = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # Another command has pruned it.
            files[file] = file.stat()
    total = sum(it.st_size for it in files.values())
    for file, status in sorted(files.items(), key=lambda it: it[1].st_mtime):
        if total > max_bytes or time.time() - status.st_mtime > MAX_UNUSED_S:
            file.unlink(missing_ok=True)
            total -= status.st_size

"""Keeps what was computed from rows, for later commands. A cache that cannot be read or written costs only time.

Each entry is one file, named by its key, in a folder that only this user can read. The file begins with a JSON line
that has the size and the checksum of each part. The parts follow: first a pickle, and then each large buffer that the
pickle refers to.
"""

import json
import os
import pickle
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from raylrl.console import recording_messages, say
from raylrl.data.sequences import CHUNK_BYTES, memory_mapped
from raylrl.errors import UsageError
from raylrl.filesystem import write_atomically
from raylrl.models.files import private_cache_folder

T = TypeVar("T")
ROW_CACHE_FOLDER = "rows"
MAX_BYTES = 20 * 10**9
MAX_UNUSED_S = 14 * 24 * 3600
PICKLE_PROTOCOL = 5  # This is the first protocol that can leave buffers outside the pickle.


def cached(key: str | None, compute: Callable[[], T], *, should_store: Callable[[T], bool] = lambda _value: True) -> T:
    """Returns the result of `compute`, from the cache if it is there. Without a `key`, the cache is not used.

    The messages that `compute` printed are cached too, and are printed again. A new result is stored only if
    `should_store` returns True for it. A caller can so refuse a result whose inputs changed after `key` was made.

    The result must be picklable. `key` must cover the version of raylrl's code, so that a stored pickle still loads.
    """
    if key is None:
        return compute()
    value: T
    entry = _load(key)
    if entry is not None:
        value, messages = entry
        for message in messages:
            say(message)
        return value
    with recording_messages() as messages:
        value = compute()
    if should_store(value):
        with suppress(OSError):
            _store(key, (value, messages))
    return value


def _store(key: str, entry: object) -> None:
    """Writes an entry, unless it is larger than the whole cache or would take half of the disk's free space."""
    buffers: list[pickle.PickleBuffer] = []
    pickled_entry = pickle.dumps(entry, PICKLE_PROTOCOL, buffer_callback=buffers.append)
    parts = [memoryview(pickled_entry)]
    for buffer in buffers:
        parts.append(buffer.raw())
    folder = private_cache_folder(ROW_CACHE_FOLDER)
    size = sum(len(part) for part in parts)
    if size > MAX_BYTES:
        return
    _prune(folder, max_bytes=MAX_BYTES - size)  # This comes first, as the space that it frees counts below.
    if size >= shutil.disk_usage(folder).free / 2:  # Checkpoints may need the same disk.
        return
    header = json.dumps([(len(part), zlib.crc32(part)) for part in parts]) + "\n"
    write_atomically(folder / key, header.encode(), *parts)


def _load(key: str) -> Any:
    """Returns the entry under `key`, or None if it is missing or damaged."""
    try:
        file = private_cache_folder(ROW_CACHE_FOLDER) / key
        with file.open("rb") as stream:
            if os.fstat(stream.fileno()).st_uid != os.getuid():  # Another user's pickle could run any code.
                return None
            header = json.loads(stream.readline(CHUNK_BYTES))
            sizes_and_checksums = [(int(size), checksum) for size, checksum in header]
            # The rest is copied to a local temporary file, and that copy is memory-mapped. The cache itself may be on
            # NFS, where losing a mapped file would end the process.
            content = memoryview(memory_mapped(_chunks_of(stream)))
    except (OSError, ValueError, TypeError, UsageError):  # `memory_mapped` raises UsageError if TMPDIR has no room.
        return None
    parts = []
    for size, checksum in sizes_and_checksums:
        part = content[:size]
        if zlib.crc32(part) != checksum:
            return None
        parts.append(part)
        content = content[size:]
    with suppress(OSError):
        os.utime(file)  # This marks the entry as recently used, for `_prune`.
    pickled_entry, *buffers = parts
    return pickle.loads(pickled_entry, buffers=buffers)


def _chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.read(CHUNK_BYTES):
        yield chunk


def _prune(folder: Path, max_bytes: int) -> None:
    """Removes the files that have long been unused, and then the least recently used, until the rest fit `max_bytes`.

    That includes any file that a killed command left half written.
    """
    statuses = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # Another command has just pruned it.
            statuses[file] = file.stat()
    total_bytes = sum(status.st_size for status in statuses.values())
    least_recent_first = sorted(statuses, key=lambda file: statuses[file].st_mtime)
    for file in least_recent_first:
        status = statuses[file]
        unused_s = time.time() - status.st_mtime
        if total_bytes > max_bytes or unused_s > MAX_UNUSED_S:
            file.unlink(missing_ok=True)
            total_bytes -= status.st_size

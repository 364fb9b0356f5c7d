"""Keeps a bucket in step with a local folder, for a run whose output is a bucket.

An object in a bucket cannot be appended to. So the driver, the process that commands the run, writes its logs in a
local folder, and a thread uploads whatever has changed.
"""

import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from raylrl.console import say
from raylrl.errors import RunError, StorageError
from raylrl.filesystem import Store

UPLOAD_EVERY_S = 10
# Each upload sends a whole file. So in the background, a large file goes up again only once it has grown by a tenth.
LARGE_BYTES = 2**23
GROWTH_FACTOR = 1.1
NOT_HIDDEN = "[!.]*"
"""A pattern that leaves out files whose names begin with a dot, as those are still being written."""


class FileVersion(NamedTuple):
    """A file's size and time of modification, which show whether the file has changed since it was uploaded."""

    size: int
    modified_ns: int

    @staticmethod
    def of(file: Path) -> "FileVersion":
        status = file.stat()
        return FileVersion(status.st_size, status.st_mtime_ns)


class Mirror:
    """Copies the files of a local folder to a bucket."""

    def __init__(self, bucket: Store, local: Path, may_write: Callable[[], bool]) -> None:
        """`may_write` returns False once another run has taken the bucket over, and nothing is uploaded after that."""
        self._bucket = bucket
        self._local = local
        self._may_write = may_write
        self._versions_in_bucket: dict[Path, FileVersion] = {}
        self._has_ended = threading.Event()
        self.lock = threading.Lock()
        """Holding this pauses uploads, so that the holder can change the local folder and the bucket together."""

    def fetch(self, *names: str) -> None:
        """Downloads each of these files that the bucket has."""
        with self.lock:
            for name in names:
                if not self._bucket.has(name):
                    continue
                file = self._local / name
                file.parent.mkdir(parents=True, exist_ok=True)
                self._bucket.download(name, file)
                self._versions_in_bucket[file] = FileVersion.of(file)

    def upload(self, *, everything: bool = True, skipped: str = "") -> None:
        """Uploads each file that has changed, but for any with the name `skipped`.

        Unless `everything` is set, a large file that has grown only a little is left for later.
        """
        with self.lock:
            for file in self._local.rglob(NOT_HIDDEN):
                if file.name == skipped or not file.is_file() or not self._may_write():
                    continue
                version = FileVersion.of(file)
                version_in_bucket = self._versions_in_bucket.get(file)
                if version == version_in_bucket:
                    continue
                if everything or not _can_wait(version, version_in_bucket):
                    self._bucket.upload(file.relative_to(self._local).as_posix(), file)
                    self._versions_in_bucket[file] = version

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Uploads in the background while the context lasts. At its end, uploads the rest and removes the local folder.

        Training goes on if uploads fail for a while. If the last upload fails, the local folder stays.
        """
        uploader = threading.Thread(target=self._upload_until_ended, daemon=True)
        uploader.start()
        has_run_succeeded = False
        try:
            yield
            has_run_succeeded = True
        finally:
            self.begin_last_upload()
            uploader.join()
            try:
                self.upload()
                shutil.rmtree(self._local, ignore_errors=True)
            except StorageError as error:
                message = f"{error} The run's logs are in {self._local}, on {socket.gethostname()}."
                if has_run_succeeded:
                    raise RunError(message) from None
                say(message)  # The run's own error matters more, so this one is not raised over it.

    def begin_last_upload(self) -> None:
        """Wakes the thread, which uploads every file that has changed, and then ends. This does not wait for it."""
        self._has_ended.set()

    def _upload_until_ended(self) -> None:
        is_failing = False
        is_last_upload = False
        while not is_last_upload:
            is_last_upload = self._has_ended.wait(UPLOAD_EVERY_S)  # This is False if the time ran out first.
            try:
                self.upload(everything=is_last_upload)
                is_failing = False
            except StorageError as error:
                if not is_failing and not is_last_upload:
                    say(f"{error} The run goes on, and will try again.")
                is_failing = True


def _can_wait(version: FileVersion, version_in_bucket: FileVersion | None) -> bool:
    """Returns whether the bucket has a large version of the file, and the file has since grown only a little."""
    if version_in_bucket is None or version_in_bucket.size < LARGE_BYTES:
        return False
    return version_in_bucket.size <= version.size <= GROWTH_FACTOR * version_in_bucket.size

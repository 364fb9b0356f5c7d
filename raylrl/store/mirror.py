"""For an output in a bucket: the driver writes its own files in a local folder, which a thread uploads."""

import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from raylrl.console import say
from raylrl.errors import RunError, StorageError
from raylrl.filesystem import Store

UPLOAD_EVERY_S = 10
SMALL_BYTES, GROWTH = 2**23, 1.1  # An object cannot be appended to, so a large file goes up only once it has grown.


class Mirror:
    def __init__(self, bucket: Store, local: Path, may_write: Callable[[], bool]) -> None:
        self._bucket, self._local, self._may_write = bucket, local, may_write
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._ended = threading.Event()
        self.lock = threading.Lock()

    def fetch(self, *names: str) -> None:
        """Downloads each of these files that the bucket has."""
        with self.lock:
            for name in filter(self._bucket.has, names):
                (file := self._local / name).parent.mkdir(parents=True, exist_ok=True)
                self._bucket.download(name, file)
                self._uploaded[file] = _stamp(file)

    def upload(self, *, everything: bool = True, skipped: str = "") -> None:
        with self.lock:
            for file in (
                it for it in self._local.rglob("[!.]*") if it.name != skipped and it.is_file() and self._may_write()
            ):
                stamp, sent = _stamp(file), self._uploaded.get(file, (-1, 0))
                if stamp != sent and (everything or not SMALL_BYTES <= sent[0] <= stamp[0] <= GROWTH * sent[0]):
                    self._bucket.upload(file.relative_to(self._local).as_posix(), file)
                    self._uploaded[file] = stamp

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """If an upload fails for a while, training goes on."""
        uploader = threading.Thread(target=self._upload_until_ended, daemon=True)
        uploader.start()
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        finally:
            self.begin_last_upload()
            uploader.join()
            try:
                self.upload()
                shutil.rmtree(self._local, ignore_errors=True)
            except StorageError as error:
                message = f"{error} The run's logs are in {self._local}, on {socket.gethostname()}."
                if has_succeeded:
                    raise RunError(message) from None
                say(message)  # The run's own error matters more.

    def begin_last_upload(self) -> None:
        self._ended.set()

    def _upload_until_ended(self) -> None:
        is_failing = is_last = False
        while not is_last:
            is_last = self._ended.wait(UPLOAD_EVERY_S)
            try:
                self.upload(everything=is_last)
                is_failing = False
            except StorageError as error:
                if not (is_failing or is_last):
                    say(f"{error} The run goes on, and will try again.")
                is_failing = True


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns

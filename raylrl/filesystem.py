"""Reads and writes files in a local folder or in a bucket, through pyarrow.

A *place* is a local path, or an s3:// or gs:// URL. A URL may have options after a "?", such as the bucket's region.
The credentials for a bucket come from the environment.
"""

import os
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from tenacity import AsyncRetrying, retry, retry_if_exception_type, stop_after_delay, wait_exponential

from raylrl.config.secrets import mask_url_secrets
from raylrl.console import say
from raylrl.errors import RunError, StorageError, UsageError, first_line

BUCKET_SCHEMES = ("s3", "gs")
PROBE_PREFIX = ".probe-"  # The start of the name of a temporary file that tests whether a place can be written to.
COPY_CHUNK_BYTES = 2**24

# This decorator calls a function again after each StorageError, with growing pauses, for up to five minutes.
retry_storage = retry(
    retry=retry_if_exception_type(StorageError), wait=wait_exponential(max=60), stop=stop_after_delay(300), reraise=True
)


async def retry_until_stored(write: Callable[[], Awaitable[object]], timeout_s: float) -> None:
    """Calls `write` until it raises no StorageError. Raises RunError if it still fails after `timeout_s`.

    This gives someone time to free space on a full disk, and gives a bucket that is down time to come back.
    """

    def warn_once(retry_state: Any) -> None:
        if retry_state.attempt_number == 1:
            say(f"{retry_state.outcome.exception()} The run waits for up to {timeout_s:g} s (timeouts.storage_s).")

    attempts = AsyncRetrying(
        retry=retry_if_exception_type(StorageError),
        wait=wait_exponential(multiplier=0.5, max=30),
        stop=stop_after_delay(timeout_s),
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        async for attempt in attempts:
            with attempt:
                await write()
    except StorageError as error:
        raise RunError(str(error)) from None


def is_url(place: str | Path) -> bool:
    return "://" in str(place)


def join_path(place: str | Path, *names: str) -> str:
    """Returns the path or URL of `names` below `place`. A URL keeps its options."""
    path, options = _split_off_options(str(place)) if is_url(place) else (str(place), "")
    return "/".join([path.rstrip("/"), *names]) + options


def absolute_place(place: str) -> str:
    """Returns a local path in its absolute form, with links resolved. Returns a URL unchanged."""
    if is_url(place):
        return place
    return str(Path(place).expanduser().resolve())


def base_name(place: str) -> str:
    """Returns the last part of a path or a URL, such as "run" for s3://bucket/run?region=a."""
    if is_url(place):
        place, _ = _split_off_options(place)
    return place.rstrip("/").split("/")[-1]


def parent_url(url: str) -> str:
    """Returns the URL of the folder that holds `url`, with the same options."""
    path, options = _split_off_options(url)
    parent_path, _, _ = path.rstrip("/").rpartition("/")
    return parent_path + options


def _split_off_options(url: str) -> tuple[str, str]:
    """Returns the URL without its options, and the options with their leading "?", or "" if there are none."""
    path, question_mark, options = url.partition("?")
    return path, question_mark + options


@contextmanager
def as_storage_errors(action: str, place: str | Path) -> Iterator[None]:
    """Turns the file system's errors into a `StorageError` that says "Cannot `action` `place`", and why."""
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        if is_url(place):
            advice = "Check that the bucket exists, and that the environment has keys for it."
            raise StorageError(f"Cannot {action} {place}: {first_line(error).rstrip('.')}. {advice}") from None
        error_number = getattr(error, "errno", None)
        cause = os.strerror(error_number) if error_number else first_line(error)
        raise StorageError(f"Cannot {action} {place}: {cause}.") from None


def write_atomically(file: Path, *content: bytes | memoryview, flush: bool = False) -> None:
    """Writes the pieces of `content` to a local file, which appears whole or not at all.

    With `flush`, the contents are on the disk before the file appears.
    """
    partial_file = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        with partial_file.open("wb") as stream:
            stream.writelines(content)
        if flush:
            flush_to_disk(partial_file)
        partial_file.replace(file)
    finally:
        partial_file.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Waits until the operating system has written a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _local_sizes(root: Path) -> dict[str, int]:
    """Returns the size of every file below `root`, by its relative name.

    Symbolic links to folders are not followed. A user may have moved a checkpoint elsewhere and left a link to it, and
    deleting old checkpoints must not delete the files behind that link.
    """

    def raise_unless_missing(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    sizes = {}
    for folder, _, file_names in os.walk(root, onerror=raise_unless_missing):
        for file_name in file_names:
            file = Path(folder, file_name)
            with suppress(FileNotFoundError):  # A live run may have deleted the file since it was listed.
                sizes[file.relative_to(root).as_posix()] = file.stat().st_size
    return sizes


class Store:
    """Reads and writes the files at and below one place, by their relative names. Every failure is a `StorageError`.

    On a local disk, this adds what pyarrow lacks: atomic writes that are flushed to the disk, and a listing that
    does not follow links.
    Streams are opened with `compression=None`, or pyarrow would compress or decompress a file by its extension.
    """

    def __init__(self, place: str | Path) -> None:
        from pyarrow.fs import FileSystem, LocalFileSystem

        self.place = str(place)
        self._is_local = not is_url(place)
        if self._is_local:
            self._file_system = LocalFileSystem()
            self._root = str(Path(place).absolute())
            return

        url = urlsplit(self.place)
        place_without_password = mask_url_secrets(self.place)
        if url.scheme not in BUCKET_SCHEMES or not url.netloc:
            raise UsageError(f"{place_without_password} is neither a folder nor an s3:// or gs:// URL with a bucket.")
        if url.password:
            raise UsageError(f"{place_without_password} holds a key, which would be stored. Set it in the environment.")
        _, _, bucket_name = url.netloc.rpartition("@")  # A user's name may precede it.
        self._root = f"{bucket_name}{unquote(url.path)}".rstrip("/")
        with as_storage_errors("reach", place):
            bucket_url = url._replace(path="").geturl()  # `_replace` is a named tuple's public method.
            self._file_system, _ = FileSystem.from_uri(bucket_url)

    def list_entries(self) -> dict[str, Any]:
        """Returns pyarrow's `FileInfo` for each file and folder directly in this place, by its name."""
        entries = self._list(folder="", recursive=False)
        return {name: entry for name, entry in entries.items() if not name.startswith(PROBE_PREFIX)}

    def file_sizes(self, folder: str = "") -> dict[str, int]:
        """Returns the size of every file below `folder`, by its name relative to that folder."""
        if self._is_local:
            with as_storage_errors("list", self.place):
                return _local_sizes(Path(self._path(folder)))
        entries = self._list(folder, recursive=True)
        return {name: entry.size for name, entry in entries.items() if entry.is_file}

    def has(self, name: str) -> bool:
        """Returns whether there is a file or a folder with this name."""
        return self._file_type(name) != "NotFound"

    def is_folder(self) -> bool:
        """Returns whether the place itself is a folder."""
        return self._file_type(name="") == "Directory"

    def read(self, name: str = "") -> bytes:
        """Returns the contents of the named file, or by default of the place itself."""
        with as_storage_errors("read", self.place), self._open_to_read(name) as stream:
            return bytes(stream.read())

    @contextmanager
    def open_seekable(self, name: str) -> Iterator[BinaryIO]:
        """Yields a stream that can seek, for reading parts of a large file."""
        with as_storage_errors("read", self.place), self._file_system.open_input_file(self._path(name)) as stream:
            yield stream

    def write(self, name: str, content: bytes) -> None:
        """Writes a file, which appears whole or not at all, and outlasts a crash of this machine."""
        with as_storage_errors("write to", self.place):
            if not self._is_local:
                with self._open_to_write(name) as stream:
                    stream.write(content)
                return
            file = Path(self._path(name))
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content, flush=True)
            with suppress(OSError):  # Some file systems cannot flush a folder.
                flush_to_disk(file.parent)

    def remove(self, *names: str) -> None:
        """Removes the named files, in the order given. A file that does not exist is skipped."""
        for name in names:
            with as_storage_errors("remove from", self.place), suppress(FileNotFoundError):
                self._file_system.delete_file(self._path(name))
            if self._is_local:
                self._remove_empty_parents(name)

    def upload(self, name: str, file: Path) -> None:
        """Copies a local file into this place, under `name`."""
        with file.open("rb") as source, as_storage_errors("write to", self.place), self._open_to_write(name) as target:
            shutil.copyfileobj(source, target, COPY_CHUNK_BYTES)

    def download(self, name: str, file: Path) -> None:
        """Copies the named file to a local file, which appears whole or not at all."""
        partial_file = file.with_name(f".{file.name}.partial")
        with (
            as_storage_errors("read", self.place),
            self._open_to_read(name) as source,
            partial_file.open("wb") as target,
        ):
            shutil.copyfileobj(source, target, COPY_CHUNK_BYTES)
        partial_file.replace(file)

    @contextmanager
    def probe(self) -> Iterator[str]:
        """Writes an empty file in this place, yields its name, and removes it afterwards."""
        name = f"{PROBE_PREFIX}{os.urandom(4).hex()}"
        self.write(name, b"")
        try:
            yield name
        finally:
            with suppress(StorageError):  # A run can work with credentials that can write but cannot delete.
                self.remove(name)

    def check_writable(self) -> None:
        """Raises StorageError unless a file can be written here."""
        with self.probe():
            pass

    def _remove_empty_parents(self, name: str) -> None:
        """Removes the local folders that deleting `name` has left empty, as a bucket has no empty folders either."""
        folders_below_root = Path(name).parents[:-1]
        with suppress(OSError):  # The first folder that is not empty ends the loop.
            for folder in folders_below_root:
                Path(self._root, folder).rmdir()

    def _list(self, folder: str, *, recursive: bool) -> dict[str, Any]:
        """Returns each entry's `FileInfo`, by its name relative to `folder`.

        The result is empty if `folder` does not exist or is a file.
        """
        from pyarrow.fs import FileSelector

        path = self._path(folder)
        with as_storage_errors("list", self.place), suppress(NotADirectoryError):
            entries = self._file_system.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive))
            return {entry.path.removeprefix(f"{path}/"): entry for entry in entries}
        return {}

    def _file_type(self, name: str) -> str:
        """Returns the name of pyarrow's `FileType` for this entry, such as "File", "Directory" or "NotFound"."""
        with as_storage_errors("read", self.place):
            return str(self._file_system.get_file_info(self._path(name)).type.name)

    def _open_to_read(self, name: str) -> Any:
        return self._file_system.open_input_stream(self._path(name), compression=None)

    def _open_to_write(self, name: str) -> Any:
        return self._file_system.open_output_stream(self._path(name), compression=None)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

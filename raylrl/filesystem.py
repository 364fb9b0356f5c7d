"""Files in a folder, or in a bucket at an s3:// or gs:// URL, through pyarrow. Keys come from the environment."""

import os
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from tenacity import AsyncRetrying, retry, retry_if_exception_type, stop_after_delay, wait_exponential

from raylrl.config.secrets import without_password
from raylrl.console import say
from raylrl.errors import RunError, StorageError, UsageError, first_line

SCHEMES = ("s3", "gs")
PROBE = ".probe-"
CHUNK_BYTES = 2**24

retry_storage = retry(
    retry=retry_if_exception_type(StorageError), wait=wait_exponential(max=60), stop=stop_after_delay(300), reraise=True
)


async def retry_until_stored(write: Callable[[], Awaitable[object]], timeout_s: float) -> None:
    """Gives someone time to see to a full disk, or to a bucket that is down."""

    def warn(state: Any) -> None:
        if state.attempt_number == 1:
            say(f"{state.outcome.exception()} The run waits for up to {timeout_s:g} s (timeouts.storage_s).")

    waits: dict[str, Any] = {"wait": wait_exponential(0.5, max=30), "stop": stop_after_delay(timeout_s)}
    try:
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(StorageError), before_sleep=warn, reraise=True, **waits
        ):
            with attempt:
                await write()
    except StorageError as error:
        raise RunError(str(error)) from None


def is_url(place: str | Path) -> bool:
    return "://" in str(place)


def join_path(place: str | Path, *names: str) -> str:
    """A path or a URL below `place`. A URL keeps its options, which follow the "?"."""
    base, mark, options = str(place).partition("?") if is_url(place) else (str(place), "", "")
    return "/".join([base.rstrip("/"), *names]) + mark + options


def absolute(place: str) -> str:
    return place if is_url(place) else str(Path(place).expanduser().resolve())


def last_name(place: str) -> str:
    return (place.partition("?")[0] if is_url(place) else place).rstrip("/").rpartition("/")[2]


def parent_of(url: str) -> str:
    base, mark, options = url.partition("?")
    return base.rstrip("/").rpartition("/")[0] + mark + options


@contextmanager
def storage_errors(action: str, place: str | Path) -> Iterator[None]:
    """Turns the file system's errors into a `StorageError` that says "Cannot `action` `place`", and why."""
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        if is_url(place):
            advice = "Check that the bucket exists, and that the environment has keys for it."
            raise StorageError(f"Cannot {action} {place}: {first_line(error).rstrip('.')}. {advice}") from None
        number = getattr(error, "errno", None)
        raise StorageError(
            f"Cannot {action} {place}: {os.strerror(number) if number else first_line(error)}."
        ) from None


def write_whole(file: Path, *content: bytes | memoryview, flush: bool = False) -> None:
    """The file appears whole or not at all."""
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        with partial.open("wb") as stream:
            stream.writelines(content)
        if flush:
            flush_to_disk(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _local_sizes(root: Path) -> Iterator[tuple[str, int]]:
    """Linked folders are not entered, or pruning a checkpoint that was moved and linked would delete the moved one."""

    def raise_unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    for file in (Path(parent, name) for parent, _, names in os.walk(root, onerror=raise_unless_gone) for name in names):
        with suppress(FileNotFoundError):  # A live run has pruned it since.
            yield file.relative_to(root).as_posix(), file.stat().st_size


class Store:
    """The files at and below one path or URL, by their relative names. Every failure is a `StorageError`.

    It adds what pyarrow lacks on a local disk: atomic, synced writes, and a listing that does not follow links.
    """

    def __init__(self, place: str | Path) -> None:
        from pyarrow.fs import FileSystem, LocalFileSystem

        self.place, self._is_local = str(place), not is_url(place)
        if self._is_local:
            self._system, self._root = LocalFileSystem(), str(Path(place).absolute())
            return
        parts, shown = urlsplit(self.place), without_password(self.place)
        if parts.scheme not in SCHEMES or not parts.netloc:
            raise UsageError(f"{shown} is neither a folder nor an s3:// or gs:// URL with a bucket.")
        if parts.password:
            raise UsageError(f"{shown} holds a key, which would be stored. Set it in the environment.")
        self._root = f"{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}".rstrip("/")
        with storage_errors("reach", place):
            self._system, _ = FileSystem.from_uri(parts._replace(path="").geturl())

    def listing(self) -> dict[str, Any]:
        """pyarrow's `FileInfo` for each file and folder at its top."""
        return {name: it for name, it in self._list("", recursive=False).items() if not name.startswith(PROBE)}

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of every file below `folder`, by its name within that."""
        if self._is_local:
            with storage_errors("list", self.place):
                return dict(_local_sizes(Path(self._path(folder))))
        return {name: it.size for name, it in self._list(folder, recursive=True).items() if it.is_file}

    def has(self, name: str) -> bool:
        return self._kind(name) != "NotFound"

    def is_folder(self) -> bool:
        return self._kind("") == "Directory"

    def read(self, name: str = "") -> bytes:
        with storage_errors("read", self.place), self._system.open_input_stream(self._path(name), None) as stream:
            return bytes(stream.read())

    @contextmanager
    def opened(self, name: str) -> Iterator[BinaryIO]:
        """A stream that can seek, for reading parts of a large file."""
        with storage_errors("read", self.place), self._system.open_input_file(self._path(name)) as stream:
            yield stream

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all, and outlasts a crash of this machine."""
        with storage_errors("write to", self.place):
            if not self._is_local:
                with self._system.open_output_stream(self._path(name), None) as stream:
                    stream.write(content)
                return
            (file := Path(self._path(name))).parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, content, flush=True)
            with suppress(OSError):  # Some file systems cannot flush a folder.
                flush_to_disk(file.parent)

    def remove(self, *names: str) -> None:
        """Removes files in this order. One that is not there is no error."""
        for name in names:
            with storage_errors("remove from", self.place), suppress(FileNotFoundError):
                self._system.delete_file(self._path(name))
            with suppress(OSError):  # As in a bucket, a folder ends with its last file.
                for folder in Path(name).parents[:-1] if self._is_local else ():
                    Path(self._root, folder).rmdir()

    def upload(self, name: str, file: Path) -> None:
        with (
            file.open("rb") as source,
            storage_errors("write to", self.place),
            self._system.open_output_stream(self._path(name), None) as stream,
        ):
            shutil.copyfileobj(source, stream, CHUNK_BYTES)

    def download(self, name: str, file: Path) -> None:
        """The local file appears whole or not at all."""
        partial = file.with_name(f".{file.name}.partial")
        with (
            storage_errors("read", self.place),
            self._system.open_input_stream(self._path(name), None) as stream,
            partial.open("wb") as target,
        ):
            shutil.copyfileobj(stream, target, CHUNK_BYTES)
        partial.replace(file)

    @contextmanager
    def probe(self) -> Iterator[str]:
        """The name of an empty file in this place, for as long as the context lasts."""
        name = f"{PROBE}{os.urandom(4).hex()}"
        self.write(name, b"")
        try:
            yield name
        finally:
            with suppress(StorageError):  # A key that may only add objects still serves.
                self.remove(name)

    def check_writable(self) -> None:
        with self.probe():
            pass

    def _list(self, folder: str, *, recursive: bool) -> dict[str, Any]:
        from pyarrow.fs import FileSelector

        root = self._path(folder)
        with storage_errors("list", self.place), suppress(NotADirectoryError):
            found = self._system.get_file_info(FileSelector(root, allow_not_found=True, recursive=recursive))
            return {it.path.removeprefix(f"{root}/"): it for it in found}
        return {}

    def _kind(self, name: str) -> str:
        with storage_errors("read", self.place):
            return str(self._system.get_file_info(self._path(name)).type.name)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

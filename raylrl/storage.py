"""Files in a folder, or in a bucket at an s3:// or gs:// URL, through pyarrow. Keys come from the environment."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from raylrl.config.secrets import without_password
from raylrl.errors import StorageError, UsageError, first_line

SCHEMES = ("s3", "gs")
PROBE = ".probe-"
CHUNK_BYTES = 2**24
patiently = retry(
    retry=retry_if_exception_type(StorageError), wait=wait_exponential(max=60), stop=stop_after_delay(300), reraise=True
)


def is_url(place: str | Path) -> bool:
    return "://" in str(place)


def within(place: str | Path, *names: str) -> str:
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


class Store(Protocol):
    """The files below one place, by their relative names. Every failure is a `StorageError`."""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of every file below `folder`, by its name within that."""

    def names(self) -> list[str]:
        """Of the files and folders at its top."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None:
        """It appears whole or not at all, and outlasts a crash of this machine."""

    def remove(self, *names: str) -> None:
        """Files, in this order. One that is not there is no fault."""


def store_at(place: str | Path) -> Store:
    return Bucket(str(place)) if is_url(place) else Folder(Path(place))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def sizes(self, folder: str = "") -> dict[str, int]:
        found, root = {}, self._path / folder
        with self.explained("list"):
            for file in (
                Path(parent, name) for parent, _, names in os.walk(root, onerror=_unless_gone) for name in names
            ):
                with suppress(FileNotFoundError):  # A live run has pruned it since.
                    found[file.relative_to(root).as_posix()] = file.stat().st_size
        return found

    def names(self) -> list[str]:
        with self.explained("list"):
            return [it.name for it in self._path.iterdir()] if self._path.exists() else []

    def has(self, name: str) -> bool:
        with self.explained("read"):
            return (self._path / name).exists()

    def read(self, name: str) -> bytes:
        with self.explained("read"):
            return (self._path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        file = self._path / name
        with self.explained("write to"):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, content, flush=True)
            with suppress(OSError):  # Some file systems cannot flush a folder.
                flush_to_disk(file.parent)

    def remove(self, *names: str) -> None:
        with self.explained("remove from"):
            for name in names:
                (self._path / name).unlink(missing_ok=True)
                with suppress(OSError):  # As in a bucket, a folder ends with its last file.
                    for folder in Path(name).parents[:-1]:
                        (self._path / folder).rmdir()

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot {action} {self._path}: {error.strerror}.") from None


def _unless_gone(error: OSError) -> None:
    """A folder that cannot be listed must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def write_whole(file: Path, content: bytes, *, flush: bool = False) -> None:
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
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


class Bucket:
    """The objects at and below one URL, by their relative names."""

    def __init__(self, url: str) -> None:
        from pyarrow.fs import FileSystem

        self.url, parts = url, urlsplit(url)
        if parts.scheme not in SCHEMES or not parts.netloc:
            raise UsageError(f"{without_password(url)} is neither a folder nor an s3:// or gs:// URL with a bucket.")
        if parts.password:
            raise UsageError(f"{without_password(url)} holds a key, which would be stored. Set it in the environment.")
        self._root = f"{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}".rstrip("/")
        with self._explained("reach"):
            self._system, _ = FileSystem.from_uri(parts._replace(path="").geturl())

    def listing(self) -> dict[str, Any]:
        from pyarrow.fs import FileSelector

        with self._explained("list"):
            found = self._system.get_file_info(FileSelector(self._root, allow_not_found=True))
        return {it.path.removeprefix(f"{self._root}/"): it for it in found if not it.base_name.startswith(PROBE)}

    def sizes(self, folder: str = "") -> dict[str, int]:
        from pyarrow.fs import FileSelector

        root = self._path(folder)
        with self._explained("list"):
            found = self._system.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
        return {it.path.removeprefix(f"{root}/"): it.size for it in found if it.is_file}

    def names(self) -> list[str]:
        return list(self.listing())

    def has(self, name: str) -> bool:
        from pyarrow.fs import FileType

        with self._explained("read"):
            return bool(self._system.get_file_info(self._path(name)).type != FileType.NotFound)

    def is_folder(self) -> bool:
        from pyarrow.fs import FileType

        with self._explained("read"):
            return bool(self._system.get_file_info(self._root).type == FileType.Directory)

    def remove(self, *names: str) -> None:
        for name in names:
            with self._explained("remove from"), suppress(FileNotFoundError):
                self._system.delete_file(self._path(name))

    def read(self, name: str = "") -> bytes:
        with self._explained("read"), self._system.open_input_stream(self._path(name), compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write to"), self._system.open_output_stream(self._path(name), compression=None) as stream:
            stream.write(content)

    def upload(self, name: str, file: Path) -> None:
        with (
            file.open("rb") as source,
            self._explained("write to"),
            self._system.open_output_stream(self._path(name), compression=None) as stream,
        ):
            shutil.copyfileobj(source, stream, CHUNK_BYTES)

    def download(self, name: str, file: Path) -> None:
        """It appears whole or not at all."""
        partial = file.with_name(f".{file.name}.partial")
        with (
            self._explained("read"),
            self._system.open_input_stream(self._path(name), compression=None) as stream,
            partial.open("wb") as target,
        ):
            shutil.copyfileobj(stream, target, CHUNK_BYTES)
        partial.replace(file)

    @contextmanager
    def probe(self) -> Iterator[str]:
        """The name of an empty object in this place, for as long as the context lasts."""
        name = f"{PROBE}{os.urandom(4).hex()}"
        self.write(name, b"")
        try:
            yield name
        finally:
            with suppress(OSError):  # A key that may only add objects still serves.
                self._system.delete_file(self._path(name))

    def check_writable(self) -> None:
        with self.probe():
            pass

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (OSError, ArrowException) as error:
            advice = "Check that the bucket exists, and that the environment has keys for it."
            raise StorageError(f"Cannot {action} {self.url}: {first_line(error).rstrip('.')}. {advice}") from None

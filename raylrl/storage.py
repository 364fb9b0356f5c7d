"""Files in a bucket, at s3:// and gs:// URLs, through pyarrow. Keys come from the environment."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from raylrl.config.secrets import without_password
from raylrl.errors import UsageError, first_line

SCHEMES = ("s3", "gs")
PROBE = ".probe-"
CHUNK_BYTES = 2**24


def is_url(place: str | Path) -> bool:
    return "://" in str(place)


def within(place: str | Path, *names: str) -> str:
    """A path or a URL below `place`. A URL keeps its options, which follow the "?"."""
    base, mark, options = str(place).partition("?") if is_url(place) else (str(place), "", "")
    return "/".join([base.rstrip("/"), *names]) + mark + options


def parent_of(url: str) -> str:
    base, mark, options = url.partition("?")
    return base.rstrip("/").rpartition("/")[0] + mark + options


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
            raise UsageError(f"Cannot {action} {self.url}: {first_line(error).rstrip('.')}. {advice}") from None

"""A run's samples for its page: each step's file, compressed, so that the browser reads only those that it shows."""

import base64
import gzip
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from raylrl.errors import StorageError
from raylrl.filesystem import Store

SAMPLE_FILE = re.compile(r"(?:(?P<kind>eval|base)/)?step-(?P<step>\d+)\.jsonl")
PICTURE = re.compile(rb'"(samples/files/[0-9a-f]+\.(?:png|jpe?g|gif|webp|svg))"')
MAX_BYTES = 40 * 2**20


class Chunk(NamedTuple):
    kind: str
    step: int
    replies: int
    content: str
    """In base64 and gzip: a line that maps the pictures' paths to their base64, and then the file's own lines."""


class SampleChunks:
    """Beyond its budget, it keeps every second step, then every fourth, and so on, with the first and the last."""

    def __init__(self, stores: Sequence[Store], max_bytes: int = MAX_BYTES) -> None:
        """A file is read from the first of `stores` that has it."""
        self._stores, self._max_bytes = stores, max_bytes
        self._made: dict[tuple[str, int], Chunk] = {}
        self.stride = 1

    def chunks(self) -> list[Chunk]:
        sizes = {name: size for store in reversed(self._stores) for name, size in store.sizes("samples").items()}
        found = sorted(filter(None, map(SAMPLE_FILE.fullmatch, sizes)), key=lambda it: int(it["step"]))
        kinds = [[it for it in found if it["kind"] == kind] for kind in ("base", "eval", None)]
        while True:
            kept = {(it[0], sizes[it[0]]): it for files in kinds for it in self._thinned(files)}
            self._made = {key: self._made[key] for key in kept if key in self._made}
            if self._fill(kept, is_least=self.stride >= max(map(len, kinds))):
                return [self._made[key] for key in kept if key in self._made]
            self.stride *= 2

    def _thinned(self, files: list[re.Match[str]]) -> list[re.Match[str]]:
        return files[: -1 : self.stride] + files[-1:]

    def _fill(self, kept: dict[tuple[str, int], re.Match[str]], *, is_least: bool) -> bool:
        """Returns whether they fit."""
        total = 0
        for key, file in kept.items():
            with suppress(StorageError):  # A resume has removed it since.
                self._made[key] = self._made.get(key) or self._chunk(file)
                total += len(self._made[key].content)
            if total > self._max_bytes and not is_least:
                return False
        return True

    def _chunk(self, file: re.Match[str]) -> Chunk:
        lines, pictures = read_first(self._stores, f"samples/{file[0]}"), {}
        for name in sorted({it.decode() for it in PICTURE.findall(lines)}):
            with suppress(StorageError):
                pictures[name] = base64.b64encode(read_first(self._stores, name)).decode()
        content = base64.b64encode(gzip.compress(json.dumps(pictures).encode() + b"\n" + lines, 4)).decode()
        return Chunk(file["kind"] or "train", int(file["step"]), lines.count(b"\n"), content)


def read_first(stores: Sequence[Store], name: str) -> bytes:
    return next((it for it in stores[:-1] if it.has(name)), stores[-1]).read(name)

"""Compresses a run's samples for its page, report.html.

Each file under samples/, which holds one step's replies, becomes a compressed "chunk". The browser then unpacks only
the chunks that it shows.

A `Store` is a local folder or a bucket that holds a copy of the run's folder. The "warm-up" is supervised training
before RL.
"""

import base64
import gzip
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from raylrl.errors import StorageError
from raylrl.filesystem import Store

# Samples come from the evaluation before the warm-up ("base"), from the other evaluations, or from training.
KINDS = ("base", "eval", "train")
# A path within samples/. Training's files lie directly in that folder.
SAMPLE_FILE = re.compile(r"(?:(?P<kind>eval|base)/)?step-(?P<step>\d+)\.jsonl")
# A JSON string that is the path of a picture which a reply's `info` refers to.
PICTURE_PATH = re.compile(rb'"(samples/files/[0-9a-f]+\.(?:png|jpe?g|gif|webp|svg))"')
MAX_SAMPLE_BYTES = 40 * 2**20  # The budget for all chunks of one page.
GZIP_LEVEL = 4


class SampleFile(NamedTuple):
    path: str
    """Relative to samples/."""
    size: int
    """In bytes. A file that has grown is a different `SampleFile`, and so is packed again."""
    kind: str
    step: int


class SampleChunk(NamedTuple):
    kind: str
    step: int
    replies: int
    """How many replies the chunk holds."""
    content: str
    """JSON lines, in gzip and then base64.

    The first line maps the path of each picture to its content in base64. The lines of the sample file follow.
    """


class SamplePacker:
    """Packs a run's samples within a budget, and keeps the chunks for the next time that the page is written.

    If all steps together exceed the budget, only every second step is taken, then every fourth, and so on. The first
    and the last step are always taken.
    """

    def __init__(self, stores: Sequence[Store], max_bytes: int = MAX_SAMPLE_BYTES) -> None:
        """A file is read from the first of `stores` that has it."""
        self._stores = stores
        self._max_bytes = max_bytes
        self._chunk_by_file: dict[SampleFile, SampleChunk] = {}
        self.stride = 1
        """One step in this many is taken."""

    def chunks(self) -> list[SampleChunk]:
        """Returns the chunks of the steps that are taken, by kind and then by step."""
        files_by_kind = self._list_files()
        most_files_of_a_kind = max(len(files) for files in files_by_kind.values())
        while True:
            chosen_files = []
            for files in files_by_kind.values():
                chosen_files += files[: -1 : self.stride] + files[-1:]  # The last file is taken whatever the stride.
            self._chunk_by_file = self._cached_chunks_of(chosen_files)  # This frees the chunks that are not needed.
            can_take_fewer = self.stride < most_files_of_a_kind
            if self._pack_all(chosen_files, stops_at_budget=can_take_fewer):
                return list(self._cached_chunks_of(chosen_files).values())
            self.stride *= 2

    def _list_files(self) -> dict[str, list[SampleFile]]:
        """Returns the sample files of each kind, in the order of their steps."""
        size_by_path: dict[str, int] = {}
        for store in reversed(self._stores):  # The first store's size stands, as its file is the one that is read.
            size_by_path.update(store.file_sizes("samples"))
        files_by_kind: dict[str, list[SampleFile]] = {kind: [] for kind in KINDS}
        for path, size in size_by_path.items():
            match = SAMPLE_FILE.fullmatch(path)
            if match:
                kind = match["kind"] or "train"
                files_by_kind[kind].append(SampleFile(path, size, kind, int(match["step"])))
        for files in files_by_kind.values():
            files.sort(key=lambda file: file.step)
        return files_by_kind

    def _cached_chunks_of(self, files: list[SampleFile]) -> dict[SampleFile, SampleChunk]:
        """Returns the chunks of those files that have been packed, in the order of `files`."""
        return {file: self._chunk_by_file[file] for file in files if file in self._chunk_by_file}

    def _pack_all(self, files: list[SampleFile], *, stops_at_budget: bool) -> bool:
        """Packs each file that has no chunk yet. Returns False if it stopped because the chunks exceed the budget."""
        total_bytes = 0
        for file in files:
            with suppress(StorageError):  # A resume has removed the file since it was listed.
                if file not in self._chunk_by_file:
                    self._chunk_by_file[file] = self._pack(file)
                total_bytes += len(self._chunk_by_file[file].content)
            if stops_at_budget and total_bytes > self._max_bytes:
                return False
        return True

    def _pack(self, file: SampleFile) -> SampleChunk:
        """Reads a sample file and the pictures that it refers to, and returns them as one chunk."""
        lines = read_from_first_store(self._stores, f"samples/{file.path}")
        picture_paths = {path.decode() for path in PICTURE_PATH.findall(lines)}
        pictures = {}
        for path in sorted(picture_paths):
            with suppress(StorageError):  # A picture that cannot be read is left out.
                pictures[path] = base64.b64encode(read_from_first_store(self._stores, path)).decode()
        compressed = gzip.compress(json.dumps(pictures).encode() + b"\n" + lines, GZIP_LEVEL)
        return SampleChunk(
            file.kind, file.step, replies=lines.count(b"\n"), content=base64.b64encode(compressed).decode()
        )


def read_from_first_store(stores: Sequence[Store], path: str) -> bytes:
    """Returns the file's content from the first store that has it. Raises `StorageError` if none does."""
    for store in stores[:-1]:
        if store.has(path):
            return store.read(path)
    return stores[-1].read(path)

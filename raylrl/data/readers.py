"""Reads records from JSON, JSONL and Parquet files, folders of them, and the hub. The content decides the format."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raylrl.errors import UsageError, first_line
from raylrl.storage import Bucket, is_url

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".gz")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")
HUB_FILE = re.compile(r"hf://datasets/(?P<repo>[^/]+/[^/]+)/(?P<file>.+)")
HUB_DATASET = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<split>.+))?")
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Record:
    """A value and where it came from, or the reason that it could not be read."""

    source: str
    unit: str
    number: int
    value: Any = None
    fault: str | None = None
    is_skipped: bool = False
    """Its fault is one that is never an error."""

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"

    @property
    def short_place(self) -> str:
        return f"{Path(self.source).name}:{self.number}"


def read_records(source: str) -> Iterator[Record]:
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        return _read_file(path, source)
    if match := HUB_FILE.fullmatch(source):
        return _read_file(_download(match["repo"], match["file"]), source)
    if is_url(source):
        return _read_content(Bucket(source).read(), "", source)
    looks_local = path.suffix.lower() in (*SUFFIXES, *TABLE_SUFFIXES) or path.parent.is_dir()
    if not looks_local and (match := HUB_DATASET.fullmatch(source)):
        return _read_hub_dataset(source, match["repo"], match["split"] or "train")
    raise UsageError(f"{source}: no such file or folder (the working directory is {Path.cwd()}).")


def _read_folder(folder: Path) -> Iterator[Record]:
    files = sorted(it for it in folder.iterdir() if it.suffix.lower() in SUFFIXES and not it.name.startswith("."))
    if not files:
        raise UsageError(f"{folder} holds no JSON, JSONL or Parquet file.")
    for file in files:
        yield from _read_file(file, str(file))


def _read_file(path: Path, source: str) -> Iterator[Record]:
    try:
        return _read_content(path.read_bytes(), path.suffix, source)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {first_line(error)}.") from None


def _read_content(content: bytes, suffix: str, source: str) -> Iterator[Record]:
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {source}: {first_line(error)}.") from None
    if content.startswith(b"PAR1"):
        return _read_parquet(content, source)
    if suffix.lower() in TABLE_SUFFIXES and not content.lstrip().startswith((b"{", b"[")):
        raise UsageError(f"{source} is a spreadsheet. Save it as JSON, JSONL or Parquet.")
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:  # Bad UTF-8 is kept as lone surrogates, so that only its own line is refused.
        return _read_json(content.decode(encoding, "surrogateescape"), source)
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not valid {encoding}: {error.reason} at byte {error.start}.") from None


def _read_parquet(content: bytes, source: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{source} is a damaged Parquet file: {first_line(error)}") from None
    return (Record(source, "row", number, row) for number, row in enumerate(rows, 1))


def _read_json(text: str, source: str) -> Iterator[Record]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Not splitlines(): JSON strings may hold U+2028 and its kin as they are.
    lines = [(number, line.lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and (lines[0][1].lstrip().startswith("[") or lines[0][1].strip() == "{"):
        return _read_documents(text, source)
    return (_read_line(line, source, number) for number, line in lines)


def _read_line(line: str, source: str, number: int) -> Record:
    try:
        return Record(source, "line", number, json.loads(line))
    except json.JSONDecodeError as error:
        return Record(source, "line", number, fault=f"not valid JSON ({error.msg}, column {error.colno})")
    except (RecursionError, ValueError) as error:
        return Record(source, "line", number, fault=f"not readable as JSON ({first_line(error)})")


def _read_documents(text: str, source: str) -> Iterator[Record]:
    """An array of rows, or indented objects one after another. A fault here leaves no way to find the next row."""
    rows, position = [], 0
    while start := re.compile(r"\S").search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            fault = f"not valid JSON ({error.msg}, column {error.colno})"
            raise UsageError(f"{source}, line {error.lineno}: {fault}.") from None
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{source} is not readable as JSON: {first_line(error)}.") from None
        rows += document if isinstance(document, list) else [document]
    return (Record(source, "row", number, row) for number, row in enumerate(rows, 1))


def _download(repo: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, repo_type="dataset"))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(f"Cannot fetch {file} from the hub data set {repo}: {first_line(error)}") from None


def _read_hub_dataset(source: str, repo: str, split: str) -> Iterator[Record]:
    import datasets

    try:
        rows = datasets.load_dataset(repo, split=split)
    except Exception as error:
        raise UsageError(f"{source} is no local file, nor a hub data set that loads: {first_line(error)}") from None
    return (Record(source, "row", number, row) for number, row in enumerate(rows, 1))

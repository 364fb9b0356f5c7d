"""Records from one file. Its content decides the format, never its name."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from raylrl.data.arrow import rows_of
from raylrl.data.columns import ReadOptions
from raylrl.data.json_rows import is_json, read_json
from raylrl.data.record import OTHER_ENCODING, Record, numbered
from raylrl.data.tables import read_delimited, read_workbook
from raylrl.errors import UsageError, first_line

COLUMNAR = {b"PAR1": "Parquet", b"\xff\xff\xff\xff": "Arrow"}  # The second is from `Dataset.save_to_disk`.
GZIP, WORKBOOKS = b"\x1f\x8b", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
HEAD_BYTES, BATCH_ROWS, STRAY_NULS = 2**20, 512, 2


def read_file(path: Path, source: str, options: ReadOptions, sheet: str | None = None) -> Iterator[Record]:
    try:
        with path.open("rb") as file, tempfile.TemporaryFile() as copy:
            content: Any = file
            if not file.seekable():  # A pipe.
                shutil.copyfileobj(file, content := copy)
            content.seek(0)
            is_gzip = content.read(len(GZIP)) == GZIP
            content.seek(0)
            content = gzip.GzipFile(fileobj=content, mode="rb") if is_gzip else content
            start = content.read(HEAD_BYTES)
            content.seek(0)
            if start[:4] in COLUMNAR:
                yield from _read_columnar(content, source, COLUMNAR[start[:4]])
            elif start.startswith(WORKBOOKS):
                yield from read_workbook(content, source, options, sheet)
            else:
                yield from _read_text(content, start, source, options)
    except UnicodeError as error:
        raise UsageError(f"{source} is not valid text: {first_line(error)}. {OTHER_ENCODING}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {source}: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def _read_columnar(file: IO[bytes], source: str, kind: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "Parquet":
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(BATCH_ROWS, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from numbered(source, rows_of(batches))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{source} is a damaged {kind} file: {first_line(error)}") from None


def _read_text(file: IO[bytes], start: bytes, source: str, options: ReadOptions) -> Iterator[Record]:
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), options.encoding)

    @contextmanager
    def opened() -> Iterator[TextIO]:
        """Bad UTF-8 is kept as lone surrogates, so that only its own row is refused."""
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()

    with opened() as text:
        head = text.read(HEAD_BYTES)
    if head[:1000].count("\0") > STRAY_NULS:
        kinds = "JSON, JSONL, CSV, TSV, Excel or Parquet, nor one of those in gzip"
        raise UsageError(f"{source} is not {kinds}. Is it text? {OTHER_ENCODING}.")
    if is_json(head):
        with opened() as text:
            yield from read_json(text, head, source)
    else:
        yield from read_delimited(opened, head, source, options)

"""Reads the records of one file. The file's content decides its format, and never its name.

A record is a row together with its place in the file.
"""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from raylrl.data.arrow import rows_of_batches
from raylrl.data.columns import ReadOptions
from raylrl.data.delimited import read_delimited
from raylrl.data.json_rows import is_json, read_json
from raylrl.data.record import ENCODING_ADVICE, Record, numbered_records
from raylrl.data.workbooks import read_workbook
from raylrl.errors import UsageError, first_line

# The bytes with which a file of each format begins.
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"  # `Dataset.save_to_disk` writes such files.
WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # A zip archive (.xlsx, .ods), and the older .xls.
BYTE_ORDER_MARKS = {  # UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

HEAD_SIZE = 2**20
"""How many bytes or characters at the start of a file are looked at to tell its format."""
BATCH_ROWS = 512
# A file is taken to be binary if it has more than a few stray NUL characters at its start.
CHARACTERS_SEARCHED_FOR_NULS = 1000
MAX_STRAY_NULS = 2


def read_file(path: Path, source: str, options: ReadOptions, sheet: str | None = None) -> Iterator[Record]:
    """Yields the file's records. `source` is its name in records and errors, and `sheet` picks a workbook's sheet."""
    try:
        with _opened_content(path) as content:
            first_bytes = content.read(HEAD_SIZE)
            content.seek(0)
            if first_bytes.startswith(PARQUET_MAGIC):
                yield from _read_columnar(content, source, format_name="Parquet")
            elif first_bytes.startswith(ARROW_STREAM_MAGIC):
                yield from _read_columnar(content, source, format_name="Arrow")
            elif first_bytes.startswith(WORKBOOK_MAGICS):
                yield from read_workbook(content, source, options, sheet)
            else:
                yield from _read_text(content, _encoding_of(first_bytes, options.encoding), source, options)
    except UnicodeError as error:
        raise UsageError(f"{source} is not valid text: {first_line(error)}. {ENCODING_ADVICE}.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {source}: {cause}.") from None


@contextmanager
def _opened_content(path: Path) -> Iterator[IO[bytes]]:
    """Opens the file's content as a stream that can be read again from its start, unzipped if the file is gzip."""
    with path.open("rb") as file, tempfile.TemporaryFile() as copy_of_pipe:
        content: IO[bytes] = file
        if not file.seekable():  # A pipe can be read only once.
            shutil.copyfileobj(file, copy_of_pipe)
            content = copy_of_pipe
        content.seek(0)
        is_gzip = content.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        content.seek(0)
        if is_gzip:
            content = cast(IO[bytes], gzip.GzipFile(fileobj=content, mode="rb"))
        yield content


def _read_columnar(file: IO[bytes], source: str, format_name: str) -> Iterator[Record]:
    """Yields the records of a "Parquet" or an "Arrow" file, of which only one batch is in memory at a time."""
    import pyarrow
    import pyarrow.parquet

    try:
        if format_name == "Parquet":
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(BATCH_ROWS, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from numbered_records(source, rows_of_batches(batches))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{source} is a damaged {format_name} file: {first_line(error)}") from None


def _encoding_of(first_bytes: bytes, default: str) -> str:
    """Returns the encoding that a file's byte order mark names, or `default` if it has no such mark."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if first_bytes.startswith(mark):
            return encoding
    return default


def _read_text(file: IO[bytes], encoding: str, source: str, options: ReadOptions) -> Iterator[Record]:
    """Yields the records of a file of JSON or of delimited text, such as CSV."""

    @contextmanager
    def open_text() -> Iterator[TextIO]:
        """Opens the file as text, from its start.

        Bytes that do not decode raise no error here. They become lone surrogates, by which a later check refuses only
        the row that has them.
        """
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()  # Otherwise the wrapper would close `file` when it is collected.

    with open_text() as text:
        head = text.read(HEAD_SIZE)
    if head[:CHARACTERS_SEARCHED_FOR_NULS].count("\0") > MAX_STRAY_NULS:
        formats = "JSON, JSONL, CSV, TSV, Excel or Parquet, nor one of those in gzip"
        raise UsageError(f"{source} is not {formats}. Is it text? {ENCODING_ADVICE}.")
    if is_json(head):
        with open_text() as text:
            yield from read_json(text, head, source)
    else:
        yield from read_delimited(open_text, head, source, options)

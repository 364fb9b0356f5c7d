"""Reads the records of a source, which is anything that a setting like `data.train` can name.

    rows.jsonl, folder/, part-*.csv    a file, a folder or a pattern on this machine
    book.xlsx:Sheet2                   one sheet of a workbook
    s3://bucket/rows/                  an object, a folder or a pattern in a bucket
    owner/name/subset:split            a data set on the Hugging Face hub, with an optional subset and split
    hf://datasets/owner/name/FILE      one file of such a data set
    seeds:100                          that many rows, each with only a `seed`

A record is a row together with its place in its file. `revisions` has the commit or branch to read, by hub data set.
"""

import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from raylrl.console import say
from raylrl.data.arrow import rows_of_batches
from raylrl.data.columns import ReadOptions
from raylrl.data.formats import BATCH_ROWS, read_file
from raylrl.data.record import HELD_OUT_NAME, Record, numbered_records
from raylrl.errors import UsageError, first_line
from raylrl.filesystem import Store, is_url, join_path
from raylrl.models.files import sha256_of_file
from raylrl.records import digest

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".arrow", ".gz")
METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""The files that the `datasets` library saves beside the rows."""
HIDDEN_PREFIXES = (".", "~$", "_")
"""How the names of hidden files, of Excel's lock files and of markers like Spark's `_SUCCESS` begin."""

HUB_FILE = re.compile(r"hf://datasets/(?P<repo>[^/]+/[^/]+)/(?P<file>.+)")
HUB_DATASET = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>.+))?")
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
SEEDS = re.compile(r"seeds:(?P<count>\d+)")
WORKBOOK_AND_SHEET = re.compile(r"(?P<file>.+\.(?:xls[xm]?|ods)):(?P<sheet>.+)", re.IGNORECASE)


class File(NamedTuple):
    """A file of rows on this machine."""

    path: Path
    name: str
    """The file's name in errors, and in the ids of its rows."""
    sheet: str | None = None


def read_records(source: str, reading: ReadOptions | None = None) -> Iterator[Record]:
    """Returns the source's records, which are read as they are asked for. No column is renamed."""
    try:
        return _records_of(source, reading or ReadOptions())
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from None


def _records_of(source: str, options: ReadOptions) -> Iterator[Record]:
    seeds_match = SEEDS.fullmatch(source)
    if seeds_match:
        seeds = range(int(seeds_match["count"]))
        return numbered_records("seeds", ({"seed": seed} for seed in seeds))
    files = _local_files(source, options.revisions)
    if files:
        return _read_files(files, options)
    if is_url(source):
        return _read_bucket(source, options)
    if hub_repo_of(source):
        return _read_hub_dataset(source, options.revisions)
    raise UsageError(f"{source}: no such file or folder (the working directory is {Path.cwd()}).")


def content_digest(source: str, revisions: Mapping[str, str], *, min_bytes: int) -> str | None:
    """Returns a digest that changes with anything that the source holds, without parsing the source.

    Returns None if the source's files have fewer than `min_bytes`, or if its content is not known until it is read, as
    with a pipe, a bucket, or a hub data set for which `revisions` gives no commit hash.
    """
    with suppress(OSError):  # Reading the source reports what is wrong.
        files = _local_files(source, revisions)
        if not files:
            return _digest_of_hub_commit(source, revisions)
        has_only_regular_files = all(file.path.is_file() for file in files)
        if has_only_regular_files and sum(file.path.stat().st_size for file in files) >= min_bytes:
            return digest([(file.name, file.sheet, sha256_of_file(file.path)) for file in files])
    return None


def _digest_of_hub_commit(source: str, revisions: Mapping[str, str]) -> str | None:
    """Returns a digest of a hub data set's name and commit, or None if `revisions` gives no commit hash for it."""
    repo = hub_repo_of(source) or ""
    revision = revisions.get(repo, "")
    if not COMMIT_HASH.fullmatch(revision):
        return None
    return digest([source, revision])


def hub_repo_of(source: str) -> str | None:
    """Returns the `owner/name` of the hub data set that the source names, or None if it names none."""
    file_match = HUB_FILE.fullmatch(source)
    if file_match:
        return file_match["repo"]
    first_folder, _, _ = source.partition("/")
    looks_local = Path(source).suffix.lower() in SUFFIXES or Path(first_folder).is_dir()
    if looks_local:
        return None
    dataset_match = HUB_DATASET.fullmatch(source)
    return dataset_match["repo"] if dataset_match else None


def _local_files(source: str, revisions: Mapping[str, str]) -> list[File]:
    """Returns the files on this machine that the source names, if any. A single file of the hub is downloaded first."""
    if is_url(source):
        hub_match = HUB_FILE.fullmatch(source)
        if not hub_match:
            return []
        return [File(_download_from_hub(hub_match["repo"], hub_match["file"], revisions), name=source)]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's version raises for an unknown user)
    if path.is_dir():
        names = _select_files_of_rows(Store(path).file_sizes(), folder=source)
        return [File(path / name, name=str(path / name)) for name in names]
    if path.exists():
        return [File(path, name=source)]
    sheet_match = WORKBOOK_AND_SHEET.fullmatch(str(path))
    if sheet_match and Path(sheet_match["file"]).is_file():
        return [File(Path(sheet_match["file"]), name=source, sheet=sheet_match["sheet"])]
    matching_paths = _matching_files(str(path))
    if not matching_paths:  # A bracket may be part of a name, and not of a pattern.
        matching_paths = _matching_files(_with_literal_brackets(str(path)))
    return [File(matching_path, name=str(matching_path)) for matching_path in matching_paths]


def _with_literal_brackets(pattern: str) -> str:
    """Returns the pattern with each `[` escaped, so that it matches a name such as `logs [old]`."""
    return pattern.replace("[", "[[]")


def _matching_files(pattern: str) -> list[Path]:
    paths = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    return sorted(path for path in paths if path.is_file() and _may_hold_rows(path.name))


def _may_hold_rows(name: str) -> bool:
    """Returns False if the file, or a folder in its relative path, is hidden or holds only metadata."""
    return not any(part.startswith(HIDDEN_PREFIXES) or part in METADATA_FILES for part in name.split("/"))


def _select_files_of_rows(names: Iterable[str], folder: str) -> list[str]:
    """Returns those of a folder's files that hold rows. Raises if there is none, or if they mix training with tests."""
    files = sorted(name for name in names if _may_hold_rows(name) and name.lower().endswith(SUFFIXES))
    if not files:
        raise UsageError(f"{folder} holds no JSON, JSONL, CSV, TSV, Excel or Parquet file.")
    training_files = [file for file in files if not HELD_OUT_NAME.search(file)]
    held_out_files = [file for file in files if HELD_OUT_NAME.search(file)]
    if training_files and held_out_files:
        training_file = training_files[0]
        example_pattern = "*train*" if "train" in training_file else training_file
        raise UsageError(
            f"{folder} holds several splits, such as {training_file} and {held_out_files[0]}. Name one split's files, "
            f"or all, with a pattern such as {join_path(folder, example_pattern)}."
        )
    return files


def _read_files(files: list[File], options: ReadOptions) -> Iterator[Record]:
    if len(files) > 1:
        say(f"Reading {len(files)} files, from {files[0].name} to {files[-1].name}.")
    return chain.from_iterable(read_file(file.path, file.name, options, file.sheet) for file in files)


def _read_bucket(url: str, options: ReadOptions) -> Iterator[Record]:
    """Yields the records of an object, a folder or a pattern in a bucket. One object at a time is downloaded."""
    place, question_mark, query = url.partition("?")  # The query has options for the bucket, such as its region.
    is_pattern = "*" in place
    root = place
    if is_pattern:  # The root is then the last folder before the first wildcard.
        before_wildcard, _, _ = place.partition("*")
        root, _, _ = before_wildcard.rpartition("/")
    bucket = Store(root + question_mark + query)
    if is_pattern:
        names = _matching_objects(bucket, _with_literal_brackets(place.removeprefix(f"{root}/")))
    elif bucket.is_folder():
        names = _select_files_of_rows(bucket.file_sizes(), folder=url)
    else:
        names = [""]  # The empty name stands for the object at the root itself.
    for name in names:
        with tempfile.TemporaryDirectory() as temporary_folder:
            local_copy = Path(temporary_folder, "rows")
            bucket.download(name, local_copy)
            yield from read_file(local_copy, join_path(root, name) if name else root, options)


def _matching_objects(bucket: Store, pattern: str) -> list[str]:
    """Returns the objects that match a glob pattern, in which only `**` reaches into further folders."""
    names = []
    for name in bucket.file_sizes():
        # To `fnmatchcase`, `*` matches slashes too, so the depth is compared separately.
        has_fitting_depth = "**" in pattern or name.count("/") == pattern.count("/")
        if has_fitting_depth and fnmatchcase(name, pattern.replace("**/", "*")) and _may_hold_rows(name):
            names.append(name)
    return sorted(names)


def _download_from_hub(repo: str, file: str, revisions: Mapping[str, str]) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, repo_type="dataset", revision=revisions.get(repo)))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(f"Cannot fetch {file} from the hub data set {repo}: {first_line(error)}") from None


def _read_hub_dataset(source: str, revisions: Mapping[str, str]) -> Iterator[Record]:
    import datasets

    repo, subset, split = HUB_DATASET.findall(source)[0]  # A part that the source lacks is empty.
    repo_and_subset = [repo, subset] if subset else [repo]
    try:
        dataset = datasets.load_dataset(*repo_and_subset, split=split or "train", revision=revisions.get(repo))
    except Exception as error:
        raise UsageError(f"{source} is no local file, nor a hub data set that loads: {first_line(error)}") from None
    # The rows are taken as Arrow, undecoded. `datasets` would decode a picture into an object whose text differs in
    # each process, and then the digest of the rows would differ too.
    return numbered_records(source, rows_of_batches(dataset.with_format("arrow").iter(BATCH_ROWS)))

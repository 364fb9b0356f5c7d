"""Records from all that a `data.*` setting can name: files, folders, globs, buckets and the hub."""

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
from raylrl.data.arrow import rows_of
from raylrl.data.columns import ReadOptions
from raylrl.data.formats import BATCH_ROWS, read_file
from raylrl.data.record import HELD_OUT, Record, numbered
from raylrl.errors import UsageError, first_line
from raylrl.filesystem import Store, is_url, join_path
from raylrl.models.files import fingerprint
from raylrl.records import digest

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".arrow", ".gz")
NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_FILE = re.compile(r"hf://datasets/(?P<repo>[^/]+/[^/]+)/(?P<file>.+)")
HUB_DATASET = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>.+))?")
COMMIT = re.compile(r"[0-9a-f]{40}")
SEEDS = re.compile(r"seeds:(?P<count>\d+)")
SHEET = re.compile(r"(?P<file>.+\.(?:xls[xm]?|ods)):(?P<sheet>.+)", re.IGNORECASE)


class File(NamedTuple):
    path: Path
    name: str
    """In errors, and in the ids of rows."""
    sheet: str | None = None


def read_records(source: str, reading: ReadOptions | None = None) -> Iterator[Record]:
    """The names in the records are the file's own."""
    try:
        return _read(source, reading or ReadOptions())
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from None


def _read(source: str, reading: ReadOptions) -> Iterator[Record]:
    if match := SEEDS.fullmatch(source):
        return numbered("seeds", ({"seed": it} for it in range(int(match["count"]))))
    if files := _files(source, reading.revisions):
        return _read_files(files, reading)
    if is_url(source):
        return _read_bucket(source, reading)
    if hub_repo(source):
        return _read_hub_dataset(source, reading.revisions)
    raise UsageError(f"{source}: no such file or folder (the working directory is {Path.cwd()}).")


def content_digest(source: str, revisions: Mapping[str, str], *, min_bytes: int) -> str | None:
    """It changes with anything that `source` holds. None if that is less than `min_bytes`, or is not known unread."""
    with suppress(OSError):  # Reading it says what is wrong.
        if not (files := _files(source, revisions)):
            commit = revisions.get(hub_repo(source) or "", "")
            return digest([source, commit]) if COMMIT.fullmatch(commit) else None
        is_pipe = not all(it.path.is_file() for it in files)
        if not is_pipe and sum(it.path.stat().st_size for it in files) >= min_bytes:
            return digest([(it.name, it.sheet, fingerprint(str(it.path))) for it in files])
    return None


def _files(source: str, revisions: Mapping[str, str]) -> list[File]:
    """Those on this disk that `source` names, if any."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if is_url(source):
        match = HUB_FILE.fullmatch(source)
        return [File(_download(match["repo"], match["file"], revisions), source)] if match else []
    if path.is_dir():
        return [File(path / it, str(path / it)) for it in _data_files(Store(path).sizes(), source)]
    if path.exists():
        return [File(path, source)]
    if (match := SHEET.fullmatch(str(path))) and Path(match["file"]).is_file():
        return [File(Path(match["file"]), source, match["sheet"])]
    return [File(it, str(it)) for it in _matches(str(path)) or _matches(str(path).replace("[", "[[]"))]


def hub_repo(source: str) -> str | None:
    """The hub data set that `source` names, if any."""
    looks_local = Path(source).suffix.lower() in SUFFIXES or Path(source.partition("/")[0]).is_dir()
    match = HUB_FILE.fullmatch(source) or (not looks_local and HUB_DATASET.fullmatch(source))
    return match["repo"] if match else None


def _matches(pattern: str) -> list[Path]:
    found = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(it for it in found if it.is_file() and _is_shown(it.name))


def _is_shown(name: str) -> bool:
    """Hidden files, an editor's locks and a writer's markers are not rows."""
    return not any(it.startswith((".", "~$", "_")) or it in NOT_ROWS for it in name.split("/"))


def _data_files(names: Iterable[str], folder: str) -> list[str]:
    files = sorted(it for it in names if _is_shown(it) and it.lower().endswith(SUFFIXES))
    if not files:
        raise UsageError(f"{folder} holds no JSON, JSONL, CSV, TSV, Excel or Parquet file.")
    training = next((it for it in files if not HELD_OUT.search(it)), None)
    if training and (held_out := next(filter(HELD_OUT.search, files), None)):
        raise UsageError(
            f"{folder} holds several splits, such as {training} and {held_out}. Name one split's files, or all, "
            f"with a pattern such as {join_path(folder, '*train*' if 'train' in training else training)}."
        )
    return files


def _read_files(files: list[File], reading: ReadOptions) -> Iterator[Record]:
    if len(files) > 1:
        say(f"Reading {len(files)} files, from {files[0].name} to {files[-1].name}.")
    return chain.from_iterable(read_file(it.path, it.name, reading, it.sheet) for it in files)


def _read_bucket(url: str, reading: ReadOptions) -> Iterator[Record]:
    place, mark, options = url.partition("?")
    root = place.partition("*")[0].rpartition("/")[0] if "*" in place else place
    bucket, pattern = Store(root + mark + options), place.removeprefix(f"{root}/").replace("[", "[[]")
    if "*" in place:
        at_its_depth = (it for it in bucket.sizes() if "**" in pattern or it.count("/") == pattern.count("/"))
        names = sorted(it for it in at_its_depth if fnmatchcase(it, pattern.replace("**/", "*")) and _is_shown(it))
    else:
        names = _data_files(bucket.sizes(), url) if bucket.is_folder() else [""]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            bucket.download(name, copy := Path(folder, "rows"))
            yield from read_file(copy, join_path(root, name) if name else root, reading)


def _download(repo: str, file: str, revisions: Mapping[str, str]) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, repo_type="dataset", revision=revisions.get(repo)))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(f"Cannot fetch {file} from the hub data set {repo}: {first_line(error)}") from None


def _read_hub_dataset(source: str, revisions: Mapping[str, str]) -> Iterator[Record]:
    import datasets

    repo, subset, split = HUB_DATASET.findall(source)[0]
    try:
        rows = datasets.load_dataset(
            repo, *filter(None, [subset]), split=split or "train", revision=revisions.get(repo)
        )
    except Exception as error:
        raise UsageError(f"{source} is no local file, nor a hub data set that loads: {first_line(error)}") from None
    # Undecoded, as a picture's object would differ in each process, and so would the rows' digest.
    return numbered(source, rows_of(rows.with_format("arrow").iter(BATCH_ROWS)))

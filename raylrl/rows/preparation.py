"""Raw logs through the task's `prepare`. `run` and `eval` keep the result, as a model's work on it is costly."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from raylrl.console import say
from raylrl.data.checks import to_json, well_formed
from raylrl.data.items import Item
from raylrl.data.record import numbered
from raylrl.errors import RunError, UsageError
from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder, private_folder
from raylrl.records import Row
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.cache_keys import preparation_key
from raylrl.rows.dataset import Dataset, split_for
from raylrl.rows.journal import Journal, Prepared
from raylrl.rows.sources import MIN_CACHED_BYTES, Source, cached_source, check_length, validated
from raylrl.store.folder import prepared_file
from raylrl.store.run import Run
from raylrl.tasks.job import Job

CACHE_FORMAT = 1
CACHE_FOLDER = f"prepared-v{CACHE_FORMAT}"
MAX_FAILED_SHARE = 0.1  # More suggests an outage, whose gaps should not be kept for later runs.


def journal_of(job: Job, source: Source) -> Journal:
    """It holds work that was paid for, so remove it only once complete rows are stored elsewhere."""
    return Journal(f"{_cache_key(job, source)}-{job.settings.seed}")


def is_complete(rows: list[Row], counts: Counter[str]) -> bool:
    return counts["failed"] <= MAX_FAILED_SHARE * len(rows)


async def prepare_rows(rollouts: Rollouts, source: Source, journal: Journal, progress: Progress) -> Prepared:
    """Goes on from any preparation of the same rows that was stopped, or that an outage cut short."""
    if journal.finished:
        say(f"Going on from {len(journal.finished)} rows of {source.name} that were prepared before.")

    async def prepare(place: int, item: Item) -> Prepared:
        if result := journal.finished.get((place, item.id)):
            return result
        _, counts = result = await rollouts.prepare(item)
        if not counts["failed"]:  # A failure is tried again, as an outage may be why the preparation was stopped.
            journal.add(place, item.id, result)
        return result

    with rollouts.scaling:
        results = await progress.each(f"Preparing {source.name}", starmap(prepare, enumerate(source.items)))
    rows = [row for prepared, _ in results for row in prepared]
    counts = sum((each for _, each in results), Counter[str]())
    say(_summary(source, rows, counts))
    return rows, counts


async def prepared(job: Job, rollouts: Rollouts, source: Source, progress: Progress) -> Source:
    return as_prepared(job, source, *await _cached(job, rollouts, source, progress)) if source.raw_rows else source


async def prepare_dataset(run: Run, sources: list[Source], rollouts: Rollouts, progress: Progress) -> Dataset:
    """Prepares any raw rows, and splits them. They are kept in the run's folder, as a resume might prepare others."""
    job, folder, found = run.job, run.folder, []
    for source in sources:
        name = prepared_file(source.key)
        is_new_to_a_fork = not run.state.has_recorded_split and not (folder.path / name).exists()
        if not source.raw_rows:
            found.append(source)
        elif not run.last_checkpoint or is_new_to_a_fork:
            stored, file = await _cached(job, rollouts, source, progress)
            found.append(as_prepared(job, source, stored, file))
            folder.add(name, stored)
        elif (file := folder.path / name).exists():
            found.append(as_prepared(job, source, file.read_bytes(), file))
        else:
            raise UsageError(f"The run cannot resume without its prepared rows, and {name} is missing.")
    return split_for(run, found)


def as_prepared(job: Job, source: Source, stored: bytes, taken_from: Path | None = None) -> Source:
    """With its prepared rows, validated. A first start and a resume both read them from `stored`, and so agree."""
    kept, own, name = json.loads(stored), job.of(source.key), f"{source.name} (prepared)"
    rows, counts = kept["rows"], Counter(kept["counts"])
    if taken_from:
        say(f"{_summary(source, rows, counts)} Taken from {taken_from}.")
    check_enough(source, rows, counts)

    def read() -> Source:
        return validated(own, name, map(well_formed, numbered(name, rows)), key=source.key, measure=check_length)

    content = f"{name} {hashlib.sha256(stored).hexdigest()}" if len(stored) >= MIN_CACHED_BYTES else None
    result = cached_source(own, source.key, lambda: content, check_length, read)
    return replace(result, name=source.name, skipped=source.skipped + result.skipped)


async def _cached(job: Job, rollouts: Rollouts, source: Source, progress: Progress) -> tuple[bytes, Path | None]:
    """The prepared rows as they are stored, and the file that had them if they are not new."""
    name = f"{_cache_key(job, source)}.json"
    with suppress(OSError):
        file = cache_folder(CACHE_FOLDER) / name
        return file.read_bytes(), file
    rows, counts = await prepare_rows(rollouts, source, journal := journal_of(job, source), progress)
    # A model's JSON may hold a lone surrogate, which must not cost all the rows.
    stored = to_json({"format": CACHE_FORMAT, "counts": counts, "rows": rows}).encode(errors="replace")
    if is_complete(rows, counts):
        try:
            write_whole(private_folder(CACHE_FOLDER) / name, stored, flush=True)
            journal.remove()
        except OSError as error:
            say(f"The prepared rows are not cached: {error}.")
    return stored, None


def check_enough(source: Source, rows: list[Row], counts: Counter[str]) -> None:
    if counts["failed"] > len(rows) / 2:
        raise RunError(
            f"{counts['failed']} rows of {source.name} could not be prepared, and only {len(rows)} could. "
            "Check that the model answers, and that it is large enough to follow the prompt."
        )
    if not rows:
        raise UsageError(f"No row of {source.name} is left after preparation.")


def _summary(source: Source, rows: list[Row], counts: Counter[str]) -> str:
    details = "; ".join(f"{name}: {count}" for name, count in sorted(counts.items()))
    return f"Prepared {len(rows)} rows from {len(source.items)} in {source.name}{f' ({details})' if details else ''}."


def _cache_key(job: Job, source: Source) -> str:
    digest = hashlib.sha256(preparation_key(job.of(source.key)).encode())
    for item in source.items:
        digest.update(to_json(item.row).encode())
    return digest.hexdigest()[:24]

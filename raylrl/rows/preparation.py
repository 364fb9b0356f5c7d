"""Has the task turn raw rows, such as chat logs, into training rows, through its `prepare` method.

That may take costly calls to a model, so the result is kept: in this user's cache for any later command, and in a run's
own folder for its resumes. It is stored as one JSON object with the `rows`, and with the `counts` that the task made.
A source is the valid rows of one `data.*` setting, a job is a task with its settings, and `Rollouts` is what runs the
task's code on the cluster. An item is a valid row together with its id. A fork is a run that starts from another run's
checkpoint. A journal is a file that records each raw row as soon as it is prepared, so that a stop loses little work.
"""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from raylrl.console import say
from raylrl.data.checks import check_well_formed, to_json
from raylrl.data.items import Item
from raylrl.data.record import numbered_records
from raylrl.errors import RunError, UsageError
from raylrl.filesystem import write_atomically
from raylrl.models.files import cache_folder, private_cache_folder
from raylrl.records import Row
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.cache_keys import preparation_digest
from raylrl.rows.dataset import Dataset, build_run_dataset
from raylrl.rows.journal import Journal, RowsAndCounts
from raylrl.rows.sources import MIN_CACHED_BYTES, Source, cached_source, check_prompt_length, validate_source
from raylrl.store.folder import prepared_rows_file
from raylrl.store.run import Run
from raylrl.tasks.job import Job

CACHE_FORMAT = 1
CACHE_FOLDER = f"prepared-v{CACHE_FORMAT}"
CACHE_KEY_DIGITS = 24
MAX_FAILED_SHARE = 0.1
"""The most failures per prepared row for which the result is cached. More suggest that a model was unreachable."""


async def prepare_dataset(run: Run, sources: list[Source], rollouts: Rollouts, progress: Progress) -> Dataset:
    """Returns the run's dataset: its sources with any raw rows prepared, and split into training and evaluation."""
    ready_sources = []
    for source in sources:
        if source.raw_row_count:
            source = await _prepared_for_run(run, source, rollouts, progress)
        ready_sources.append(source)
    return build_run_dataset(run, ready_sources)


async def _prepared_for_run(run: Run, source: Source, rollouts: Rollouts, progress: Progress) -> Source:
    """Returns the source with its rows prepared.

    The run's folder keeps the prepared rows for a resume, because preparing again might give other rows.
    """
    file_name = prepared_rows_file(source.setting_key)
    file = run.folder.path / file_name
    # A fork has a checkpoint before it has trained, so a checkpoint alone does not prove that rows were prepared. The
    # parent's file was copied only if the fork's settings would give the same rows. A run records its split into
    # training and evaluation rows when it starts to train.
    is_new_to_a_fork = not run.state.has_recorded_split and not file.exists()
    if run.last_checkpoint is None or is_new_to_a_fork:
        stored, cache_file = await _load_or_prepare(run.job, rollouts, source, progress)
        prepared_source = with_prepared_rows(run.job, source, stored, taken_from=cache_file)
        run.folder.add(file_name, stored)
        return prepared_source
    if not file.exists():
        raise UsageError(f"The run cannot resume without its prepared rows, and {file_name} is missing.")
    return with_prepared_rows(run.job, source, file.read_bytes(), taken_from=file)


async def prepare_source(job: Job, rollouts: Rollouts, source: Source, progress: Progress) -> Source:
    """Returns the source with its rows prepared, or the source itself if it has no raw rows."""
    if not source.raw_row_count:
        return source
    stored, cache_file = await _load_or_prepare(job, rollouts, source, progress)
    return with_prepared_rows(job, source, stored, taken_from=cache_file)


def with_prepared_rows(job: Job, source: Source, stored: bytes, taken_from: Path | None = None) -> Source:
    """Returns the source with the prepared rows in `stored`, validated and checked for length, as its rows.

    `stored` is the JSON form of a preparation. A first start and a resume both read the rows from that form, and so get
    exactly the same rows. `taken_from` is the file that `stored` was read from, or None if the rows were just prepared.
    """
    preparation = json.loads(stored)
    rows = preparation["rows"]
    counts = Counter(preparation["counts"])
    if taken_from:
        say(f"{_summary(source, rows, counts)} Taken from {taken_from}.")
    check_enough_prepared(source, rows, counts)
    source_job = job.for_source(source.setting_key)
    name_in_errors = f"{source.path} (prepared)"

    def validate_rows() -> Source:
        records = (check_well_formed(record) for record in numbered_records(name_in_errors, rows))
        return validate_source(
            source_job, name_in_errors, records, key=source.setting_key, length_check=check_prompt_length
        )

    content_digest = None  # Without a digest, the validated rows are not cached.
    if len(stored) >= MIN_CACHED_BYTES:
        content_digest = f"{name_in_errors} {hashlib.sha256(stored).hexdigest()}"
    # This calls `validate_rows` only if the cache has no result for this digest and this check.
    valid = cached_source(source_job, source.setting_key, lambda: content_digest, check_prompt_length, validate_rows)
    return replace(valid, path=source.path, skipped_count=source.skipped_count + valid.skipped_count)


async def _load_or_prepare(
    job: Job, rollouts: Rollouts, source: Source, progress: Progress
) -> tuple[bytes, Path | None]:
    """Returns the source's prepared rows in their stored form, and the cache's file that had them, if any did."""
    file_name = f"{_cache_key(job, source)}.json"
    with suppress(OSError):
        cache_file = cache_folder(CACHE_FOLDER) / file_name
        return cache_file.read_bytes(), cache_file
    journal = open_journal(job, source)
    rows, counts = await prepare_rows(rollouts, source, journal, progress)
    # A model's JSON may hold a lone surrogate, which UTF-8 cannot encode. That must not cost all the rows.
    stored = to_json({"format": CACHE_FORMAT, "counts": counts, "rows": rows}).encode(errors="replace")
    if has_few_failures(rows, counts):
        try:
            write_atomically(private_cache_folder(CACHE_FOLDER) / file_name, stored, flush=True)
            journal.remove()
        except OSError as error:
            say(f"The prepared rows are not cached: {error}.")
    return stored, None


async def prepare_rows(rollouts: Rollouts, source: Source, journal: Journal, progress: Progress) -> RowsAndCounts:
    """Runs the task's `prepare` on each of the source's rows, and returns all the new rows and the summed counts.

    Rows that are not raw go through `prepare` too. A row whose result `journal` has from an earlier, interrupted
    preparation is not prepared again.
    """
    if journal.finished:
        say(f"Going on from {len(journal.finished)} rows of {source.path} that were prepared before.")

    async def prepare_one(index: int, item: Item) -> RowsAndCounts:
        if (index, item.id) in journal.finished:
            return journal.finished[index, item.id]
        new_rows, new_counts = await rollouts.prepare(item)
        # A failed row is not recorded, so that the next attempt tries it again. Its model may just have been down.
        if not new_counts["failed"]:
            journal.add(index, item.id, (new_rows, new_counts))
        return new_rows, new_counts

    with rollouts.autoscaler:  # Within this context, the number of each model's replicas follows the demand.
        preparations = (prepare_one(index, item) for index, item in enumerate(source.items))
        results = await progress.gather_with_count(f"Preparing {source.path}", preparations)
    rows = []
    counts: Counter[str] = Counter()
    for rows_of_item, counts_of_item in results:
        rows.extend(rows_of_item)
        counts += counts_of_item
    say(_summary(source, rows, counts))
    return rows, counts


def open_journal(job: Job, source: Source) -> Journal:
    """Returns the journal of this preparation. It holds paid work, so remove it only once complete rows are stored."""
    return Journal(f"{_cache_key(job, source)}-{job.settings.seed}")


def has_few_failures(rows: list[Row], counts: Counter[str]) -> bool:
    """Returns whether few enough rows have failed for the result to be kept for later commands."""
    return counts["failed"] <= MAX_FAILED_SHARE * len(rows)


def check_enough_prepared(source: Source, rows: list[Row], counts: Counter[str]) -> None:
    """Raises if the preparation gave no rows, or had more than one failure for every two rows that it gave."""
    if counts["failed"] > len(rows) / 2:
        raise RunError(
            f"{counts['failed']} rows of {source.path} could not be prepared, and only {len(rows)} could. "
            "Check that the model answers, and that it is large enough to follow the prompt."
        )
    if not rows:
        raise UsageError(f"No row of {source.path} is left after preparation.")


def _summary(source: Source, rows: list[Row], counts: Counter[str]) -> str:
    summary = f"Prepared {len(rows)} rows from {len(source.items)} in {source.path}"
    if not counts:
        return f"{summary}."
    details = "; ".join(f"{name}: {count}" for name, count in sorted(counts.items()))
    return f"{summary} ({details})."


def _cache_key(job: Job, source: Source) -> str:
    """Returns a digest of the source's raw rows, and of all that decides what the task makes of them."""
    content_hash = hashlib.sha256(preparation_digest(job.for_source(source.setting_key)).encode())
    for item in source.items:
        content_hash.update(to_json(item.row).encode())
    return content_hash.hexdigest()[:CACHE_KEY_DIGITS]

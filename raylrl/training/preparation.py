"""Raw logs through the task's `prepare`. `run` and `eval` keep the result, as a model's work on it is costly."""

import hashlib
import json
from collections import Counter
from pathlib import Path

from raylrl.console import say
from raylrl.data.checks import to_json, well_formed
from raylrl.data.record import numbered
from raylrl.errors import RunError, UsageError
from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder
from raylrl.records import Row
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.folder import prepared_file
from raylrl.store.run import Run
from raylrl.tasks.api import Task
from raylrl.tasks.job import Job
from raylrl.training.dataset import Dataset, split
from raylrl.training.sources import Source, check_length, validated

CACHE_FORMAT = 1
MAX_FAILED_SHARE = 0.1  # More suggests an outage, whose gaps should not be kept for later runs.


async def prepare_rows(
    job: Job, rollouts: Rollouts, source: Source, progress: Progress
) -> tuple[list[Row], Counter[str]]:
    with rollouts.scaling:
        results = await progress.each(f"Preparing {source.name}", map(rollouts.prepare, source.items))
    rows = [row for prepared, _ in results for row in prepared]
    counts = sum((each for _, each in results), Counter[str]())
    say(_summary(source, rows, counts))
    return rows, counts


async def prepared(job: Job, rollouts: Rollouts, source: Source, progress: Progress) -> Source:
    return _checked(job, source, *await _cached(job, rollouts, source, progress)) if is_raw(job, source) else source


async def prepare_dataset(run: Run, sources: list[Source], rollouts: Rollouts, progress: Progress) -> Dataset:
    """Prepares any raw rows, and splits them. They are kept in the run's folder, as a resume might prepare others."""
    job, folder, found = run.job, run.folder, []
    for source in sources:
        name = prepared_file(source.key)
        is_new_to_a_fork = not run.state.layout and not (folder.path / name).exists()
        if not is_raw(job, source):
            found.append(source)
        elif not run.last_checkpoint or is_new_to_a_fork:
            rows, counts = await _cached(job, rollouts, source, progress)
            found.append(_checked(job, source, rows, counts))
            folder.add(name, _stored(rows, counts))
        elif (folder.path / name).exists():
            found.append(_checked(job, source, *_read(folder.path / name, source)))
        else:
            raise UsageError(f"The run cannot resume without its prepared rows, and {name} is missing.")
    return split(job, *found, split_digest=run.state.layout).resumed(run.state, job.settings)


def as_prepared(job: Job, source: Source, stored: bytes) -> Source:
    """With the rows that a run has kept for it."""
    kept = json.loads(stored)
    return _checked(job, source, kept["rows"], Counter(kept["counts"]))


def is_raw(job: Job, source: Source) -> bool:
    task = job.of(source.key).task
    return type(task).is_raw is not Task.is_raw and any(task.is_raw(item.row) for item in source.items)


async def _cached(job: Job, rollouts: Rollouts, source: Source, progress: Progress) -> tuple[list[Row], Counter[str]]:
    if (file := _cache_file(job, source)).exists():
        return _read(file, source)
    rows, counts = await prepare_rows(job, rollouts, source, progress)
    if counts["failed"] <= MAX_FAILED_SHARE * len(rows):
        write_whole(file, _stored(rows, counts))
    return rows, counts


def _stored(rows: list[Row], counts: Counter[str]) -> bytes:
    """A model's JSON may hold a lone surrogate, which must not cost all the rows."""
    return to_json({"format": CACHE_FORMAT, "counts": counts, "rows": rows}).encode(errors="replace")


def _read(file: Path, source: Source) -> tuple[list[Row], Counter[str]]:
    stored = json.loads(file.read_text("utf-8"))
    rows, counts = stored["rows"], Counter(stored["counts"])
    say(f"{_summary(source, rows, counts)} Taken from {file}.")
    return rows, counts


def _checked(job: Job, source: Source, rows: list[Row], counts: Counter[str]) -> Source:
    check_enough(source, rows, counts)
    name = f"{source.name} (prepared)"
    records = map(well_formed, numbered(name, rows))
    result = validated(job.of(source.key), name, records, key=source.key, measure=check_length)
    return Source(source.name, result.items, source.skipped + result.skipped, key=source.key)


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


def _cache_file(job: Job, source: Source) -> Path:
    job = job.of(source.key)
    digest = hashlib.sha256(repr((job.spec.code.text(), job.task.preparation_inputs())).encode())
    for item in source.items:
        digest.update(to_json(item.row).encode())
    return cache_folder(f"prepared-v{CACHE_FORMAT}") / f"{digest.hexdigest()[:24]}.json"

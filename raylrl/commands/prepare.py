"""`raylrl prepare`: raw logs to training rows, in a JSONL file or on standard output."""

import os
import sys
from collections import Counter
from pathlib import Path

from raylrl.cluster import run_on_cluster
from raylrl.data.rows import to_json
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.records import Row
from raylrl.report.progress import Progress, say
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.dataset import Source, read_source, required
from raylrl.stages.preflight import check_models
from raylrl.stages.preparation import check_enough, prepare_rows, write_whole


def main(job: Job) -> None:
    source = read_source(job, required(job, "train"), measure=None)
    output = _output_file(job.settings.output, source.name) if job.settings.output else None
    gpus = check_models(job, [name for name in job.task.frozen_models() if name not in job.task.scorers])
    rows, counts = run_on_cluster(lambda: _prepare(job, source), gpus)
    check_enough(source, rows, counts)
    text = "".join(to_json(row) + "\n" for row in rows)
    if output:
        write_whole(output, text)
        say(f"Wrote {output}")
    else:
        sys.stdout.write(text)


async def _prepare(job: Job, source: Source) -> tuple[list[Row], Counter[str]]:
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            return await prepare_rows(job, rollouts, source, progress)


def _output_file(output: str, source: str) -> Path:
    path = Path(output).expanduser().resolve()
    if path.is_dir():
        raise UsageError(f"output={output} is a folder. Name the JSONL file to write.")
    if path == Path(source).expanduser().resolve():
        raise UsageError(f"output={output} is the raw file itself. Name another, so that the logs are kept.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"output={output} cannot be made: {error.strerror}.") from None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"output={output} cannot be made: you cannot write to {path.parent}.")
    return path

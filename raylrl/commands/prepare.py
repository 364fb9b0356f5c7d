"""`raylrl prepare`: raw logs to training rows, in a JSONL file or on standard output."""

from collections.abc import Callable
from pathlib import Path

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import job_resources
from raylrl.config.data import TRAIN
from raylrl.console import print_results, say
from raylrl.data.checks import to_json
from raylrl.errors import UsageError
from raylrl.filesystem import Store, is_url, parent_of, write_whole
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.journal import Journal, Prepared
from raylrl.rows.preparation import check_enough, is_complete, journal_of, prepare_rows
from raylrl.rows.sources import Source, read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.output import lasting_path
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles
from raylrl.training.preflight import check_models


def main(job: Job) -> None:
    key, *others = source_keys(job, TRAIN)
    if others:
        raise UsageError("prepare writes one file, so data.train must name one source.")
    source = read_source(job, key, measure=None)
    write = _writer(job.settings.output, source.name) if job.settings.output else None
    roles = job.serving_roles([name for name in job.roles.frozen_models if name not in job.roles.scorers])
    check_models(job, roles)
    job = fit_to_gpus(job, roles)
    journal = journal_of(job, source)
    rows, counts = run_on_cluster(
        lambda: _prepare(job, roles, source, journal), job.settings, job_resources(job, roles)
    )
    check_enough(source, rows, counts)
    text = "".join(to_json(row) + "\n" for row in rows).encode(errors="replace").decode()
    if write:
        write(text)
        say(f"Wrote {job.settings.output}")
    else:
        print_results([text])
    if is_complete(rows, counts):
        journal.remove()


async def _prepare(job: Job, roles: Roles, source: Source, journal: Journal) -> Prepared:
    with Progress() as progress:
        async with Rollouts(job, roles) as rollouts:
            return await prepare_rows(rollouts, source, journal, progress)


def _writer(output: str, source: str) -> Callable[[str], None]:
    """Checks the place now, before any model is paid for."""
    if Path(output).expanduser().resolve() == Path(source).expanduser().resolve():
        raise UsageError(f"output={output} is the raw file itself. Name another, so that the logs are kept.")
    if is_url(output):
        Store(parent_of(output)).check_writable()
        return lambda text: Store(output).write("", text.encode())
    path = lasting_path(output)
    if path.is_dir():
        raise UsageError(f"output={output} is a folder. Name the JSONL file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return lambda text: write_whole(path, text.encode())

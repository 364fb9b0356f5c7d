"""`raylrl prepare`: turns raw data, such as logs, into training rows. They go to a JSONL file or to standard output.

The task's own `prepare` does the work, and may call models for it. What is finished goes into a *journal* on disk, so a
command that is interrupted and given again does not pay for the same calls twice. A *job* is a task with its checked
settings. Its *roles* are the models that the command starts. A *source* is one file or data set of rows. `Rollouts`
owns the Ray actors that run the task and its models.
"""

from collections.abc import Callable
from pathlib import Path

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import resources_of_roles
from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.console import print_results, say
from raylrl.data.checks import to_json
from raylrl.errors import UsageError
from raylrl.filesystem import Store, is_url, parent_url, write_atomically
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.journal import Journal, RowsAndCounts
from raylrl.rows.preparation import check_enough_prepared, has_few_failures, open_journal, prepare_rows
from raylrl.rows.sources import Source, read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.output import check_output_path
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles
from raylrl.training.preflight import check_models_can_load


def main(job: Job) -> None:
    """Prepares the rows of `data.train`, and writes them to `output` if that is set."""
    source_key, *other_source_keys = source_keys(job, DATA_TRAIN_KEY)
    if other_source_keys:
        raise UsageError("prepare writes one file, so data.train must name one source.")
    source = read_source(job, source_key, length_check=None)
    write_output = None
    if job.settings.output:
        write_output = _checked_writer(job.settings.output, raw_file=source.path)

    # Preparation may call the models that generate and are never trained. It needs no policy and no reward model.
    model_names = [name for name in job.roles.frozen_models if name not in job.roles.scorer_models]
    roles = job.serving_roles(model_names)
    check_models_can_load(job, roles)
    job = fit_to_gpus(job, roles)  # This chooses settings with which the models fit the GPUs.

    journal = open_journal(job, source)
    resources = resources_of_roles(job, roles)
    # `counts` has what the task counted as it went, such as the rows that it failed to make.
    rows, counts = run_on_cluster(lambda: _prepare(job, roles, source, journal), job.settings, resources)
    check_enough_prepared(source, rows, counts)  # This raises if there are no rows, or too many have failed.

    text = "".join(to_json(row) + "\n" for row in rows)
    text = text.encode(errors="replace").decode()  # A lone surrogate, which UTF-8 cannot hold, becomes "?".
    if write_output:
        write_output(text)
        say(f"Wrote {job.settings.output}")
    else:
        print_results([text])
    # This limit on failures is stricter than the one above. Beyond it, the journal stays, so that a second try does
    # only what is missing.
    if has_few_failures(rows, counts):
        journal.remove()


async def _prepare(job: Job, roles: Roles, source: Source, journal: Journal) -> RowsAndCounts:
    with Progress() as progress:
        async with Rollouts(job, roles) as rollouts:
            return await prepare_rows(rollouts, source, journal, progress)


def _checked_writer(output: str, raw_file: str) -> Callable[[str], None]:
    """Returns a function that writes a text to `output`. A bad place is refused here, before any model is paid for."""
    if Path(output).expanduser().resolve() == Path(raw_file).expanduser().resolve():
        raise UsageError(f"output={output} is the raw file itself. Name another, so that the logs are kept.")
    if is_url(output):
        Store(parent_url(output)).check_writable()
        return lambda text: Store(output).write("", text.encode())  # The empty name stands for the URL itself.

    path = check_output_path(output)  # This raises for a place that cannot be written, or that a Ray job would delete.
    if path.is_dir():
        raise UsageError(f"output={output} is a folder. Name the JSONL file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return lambda text: write_atomically(path, text.encode())

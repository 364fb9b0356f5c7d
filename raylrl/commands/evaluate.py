"""`raylrl eval`: a model's metrics on the held-out rows, without training."""

from contextlib import ExitStack

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import Resources, job_resources
from raylrl.config.models import START
from raylrl.console import print_results, say
from raylrl.data.items import Split
from raylrl.errors import RunError, UsageError
from raylrl.models.files import export_metadata
from raylrl.records import Episode
from raylrl.report.progress import Progress
from raylrl.report.report import publishing
from raylrl.rollout.rollouts import Rollouts
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import RunFolder, json_line
from raylrl.store.output import Output
from raylrl.tasks.job import Job
from raylrl.training.dataset import Source, check_length, evaluated_part, hold_out_part, read_source, required_source
from raylrl.training.evaluation import evaluate
from raylrl.training.preflight import check_models
from raylrl.training.preparation import prepared
from raylrl.training.reward_model import say_if_untrained


def main(job: Job) -> None:
    output = Output(job.settings, job.spec.code.name) if job.settings.output else None
    job = _with_starts(job.with_verdict_cache_in(output.local_folder) if output else job)
    source = read_source(job, job.settings.data.eval or required_source(job, "train"), measure=check_length)
    check_models(job, used := job.used_models())
    job = fit_to_gpus(job, used)
    settings, resources = job.settings, job_resources(job, used)
    say_if_untrained(job)
    with ExitStack() as stack:
        if output:
            stack.enter_context(output.mirrored())
            stack.enter_context(publishing(output))
        metrics, episodes = run_on_cluster(lambda: _evaluate(job, source, resources), settings, resources)
        if output:
            folder = RunFolder(output.local_folder)
            folder.write_settings(settings, {"rows_eval": len(episodes), "rows_skipped": source.skipped})
            folder.add_metrics({"step": 0, **metrics})
            folder.add_samples(0, episodes, "eval")
            folder.write_backlog()
    if metrics["eval/reward"] is None:
        raise RunError("The evaluation gave no reward.")
    print_results([json_line(metrics)])


def _with_starts(job: Job) -> Job:
    """With no training, NAME@start is the model that NAME was trained from."""
    for name in filter(job.settings.uses_start_model, job.task.policies):
        if start := export_metadata(job.settings.models[name]).get("start"):
            job = job.with_model(name + START, **start)
            say(f"{name}{START} is {start['path']}, from which {name} was trained.")
        else:
            say(f"{name}{START} is {name} itself. To compare it with another model, set models.{name}{START}.path.")
    return job


def _split(job: Job) -> Split:
    """The split of the run which trained the policy, as any other may hold out rows that it was trained on."""
    settings = job.settings
    for model in (settings.models[name] for name in job.task.policies):
        metadata = export_metadata(model) if model.is_hosted else {}
        if metadata and "split" not in metadata:  # 0.1.0 did not record it.
            return Split(fraction=settings.data.eval_fraction, seed=settings.seed)
        if metadata.get("split"):
            return Split(fraction=metadata["split"]["fraction"], seed=metadata["split"]["seed"])
    return Split(fraction=settings.data.eval_fraction, seed=None)


async def _evaluate(
    job: Job, source: Source, resources: list[Resources]
) -> tuple[dict[str, float | None], list[Episode]]:
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            items = (await prepared(job, rollouts, source, progress)).items
            if not job.settings.data.eval:  # The rows that `run` would hold out.
                _, items = hold_out_part(job, items, _split(job))
            if not items:
                raise UsageError(f"No row of {source.name} is held out. To evaluate on it, name it in data.eval.")
            await rollouts.place(resources)
            progress.phase("Loading models")
            await rollouts.start_all()
            with rollouts.scaling:
                return await evaluate(job, rollouts, evaluated_part(job, items), progress)

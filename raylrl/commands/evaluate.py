"""`raylrl eval`: a model's metrics on the held-out rows, without training."""

from contextlib import ExitStack

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import Resources, job_resources
from raylrl.config.data import EVAL, TRAIN
from raylrl.config.models import START
from raylrl.console import print_results, say
from raylrl.data.items import Item
from raylrl.errors import RunError, UsageError
from raylrl.models.digests import start_of
from raylrl.records import Episode
from raylrl.report.progress import Progress
from raylrl.report.report import publishing
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.division import Part, held_out, rows_to_evaluate
from raylrl.rows.lineage import exported_ancestors, inherited_rule, say_if_trained_on, without_trained
from raylrl.rows.preparation import prepared
from raylrl.rows.sources import Source, check_length, read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import RunFolder, source_types
from raylrl.store.json_lines import json_line
from raylrl.store.output import Output
from raylrl.tasks.job import Job
from raylrl.training.evaluation import evaluate
from raylrl.training.preflight import check_models
from raylrl.training.reward_model import say_if_untrained


def main(job: Job) -> None:
    if not job.roles.runs_rollouts:
        raise UsageError(
            f"eval samples replies, and algo={job.settings.algo} has none. A run with steps=0 gives its loss."
        )
    output = Output(job.settings, job.spec.code.name) if job.settings.output else None
    job = _with_starts(job.with_verdict_cache_in(output.local_folder) if output else job)
    keys = source_keys(job, EVAL if job.settings.data.eval else TRAIN)
    sources = [read_source(job, it, measure=check_length) for it in keys]
    roles = job.serving_roles()
    check_models(job, roles)
    job = fit_to_gpus(job, roles)
    settings, resources = job.settings, job_resources(job, roles)
    say_if_untrained(job)
    with ExitStack() as stack:
        if output:
            stack.enter_context(output.mirrored())
            stack.enter_context(publishing(output))
        metrics, episodes = run_on_cluster(lambda: _evaluate(job, sources, resources), settings, resources)
        if output:
            folder = RunFolder(output.local_folder)
            counts = {"rows_eval": len(episodes), "rows_skipped": sum(source.skipped for source in sources)}
            folder.write_settings(settings, counts, job.asked, source_types(job))
            folder.add_metrics({"step": 0, **metrics})
            folder.add_samples(0, episodes, "eval")
            folder.write_backlog()
    if metrics["eval/reward"] is None:
        raise RunError("The evaluation gave no reward.")
    print_results([json_line(metrics)])


def _with_starts(job: Job) -> Job:
    """With no training, NAME@start is the model that NAME was trained from."""
    for name in filter(job.settings.uses_start_model, job.task.policies):
        if start := start_of(job.settings.models[name]):
            job = job.with_model(name + START, **start)
            say(f"{name}{START} is {start['path']}, from which {name} was trained.")
        else:
            say(f"{name}{START} is {name} itself. To compare it with another model, set models.{name}{START}.path.")
    return job


def rows_for(job: Job, sources: list[Source]) -> list[Item]:
    """The sets of data.eval, or else the held-out rows of data.train that no policy has been trained on."""
    ancestors = exported_ancestors(job)
    if job.settings.data.eval:
        parts = [Part.whole(source) for source in sources]
        say_if_trained_on(parts, ancestors)
        return rows_to_evaluate(job, parts)
    fractions = [ancestor.split["fraction"] for ancestor in ancestors if ancestor.split["fraction"]]
    rule = inherited_rule(ancestors, fractions[0] if fractions else job.settings.data.eval_fraction)
    parts = held_out(job, sources, rule).evaluated
    if not any(parts):
        raise UsageError(f"No row of {sources[-1].name} is held out. To evaluate on it, name it in data.eval.")
    advice = "Name the rows to evaluate on in data.eval."
    for ancestor in ancestors:
        trained = ancestor.trained(job, sources)
        if trained is None:
            raise UsageError(f"The run of {ancestor.name} held out no rows, and may have trained on these. {advice}")
        parts = without_trained(parts, trained, ancestor.name, advice)
    return rows_to_evaluate(job, parts)


async def _evaluate(
    job: Job, sources: list[Source], resources: list[Resources]
) -> tuple[dict[str, float | None], list[Episode]]:
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            items = rows_for(job, [await prepared(job, rollouts, source, progress) for source in sources])
            await rollouts.place(resources)
            progress.phase("Loading models")
            await rollouts.start_all()
            with rollouts.scaling:
                return await evaluate(job, rollouts, items, progress)

"""`raylrl eval`: prints a model's metrics on the evaluation rows, without training it.

With `output=FOLDER`, it also stores the metrics and the samples as a run does, for `raylrl view` and `raylrl compare`.
A *source* is the rows that one `data.*` setting names. An *episode* is all the replies that one row produced. A *job*
is a task with its checked settings. Its *roles* are the models that the command starts. An *item* is a row with its id
and its source. A *raw* row is data that the task must first turn into training rows. An *ancestor* is an earlier run
that trained the model.
"""

from contextlib import ExitStack

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import Resources, resources_of_roles
from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.config.models import START_SUFFIX
from raylrl.console import print_results, say
from raylrl.data.items import Item
from raylrl.errors import RunError, UsageError
from raylrl.models.digests import training_start_settings
from raylrl.records import Episode
from raylrl.report.progress import Progress
from raylrl.report.report import updating_page_and_wandb
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.division import Part, divide_by_rank, rows_to_evaluate
from raylrl.rows.lineage import exported_ancestors, inherited_split_rule, say_if_trained_on, without_rows_trained_on
from raylrl.rows.preparation import prepare_source
from raylrl.rows.sources import Source, check_prompt_length, read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import RunFolder, settings_types_by_source
from raylrl.store.json_lines import json_line
from raylrl.store.output import Output
from raylrl.tasks.job import Job
from raylrl.training.evaluation import evaluate
from raylrl.training.preflight import check_models_can_load
from raylrl.training.reward_model import warn_if_reward_model_is_untrained

Metrics = dict[str, float | None]


def main(job: Job) -> None:
    """Evaluates the job's policies, and prints the metrics as one line of JSON."""
    if not job.roles.runs_rollouts:  # This is so under SFT and DPO.
        raise UsageError(
            f"eval samples replies, and algo={job.settings.algo} has none. A run with steps=0 gives its loss."
        )
    output = None
    if job.settings.output:
        output = Output(job.settings, job.spec.code.name)  # The second argument is the task's name.
        job = job.with_verdict_cache_in(output.local_folder)  # A verdict is a judge's answer.
    job = _with_start_models(job)

    rows_setting = DATA_EVAL_KEY if job.settings.data.eval else DATA_TRAIN_KEY
    sources = [read_source(job, key, length_check=check_prompt_length) for key in source_keys(job, rows_setting)]

    roles = job.serving_roles()
    check_models_can_load(job, roles)
    job = fit_to_gpus(job, roles)  # This chooses the sizes that the user left open, such as numbers of replicas.
    resources = resources_of_roles(job, roles)
    warn_if_reward_model_is_untrained(job)  # This concerns the task's reward model, which only a run trains.

    with ExitStack() as stack:
        if output:
            stack.enter_context(output.mirroring_to_bucket())
            # This keeps report.html and Weights & Biases up to date.
            stack.enter_context(updating_page_and_wandb(output))
        metrics, episodes = run_on_cluster(lambda: _evaluate(job, sources, resources), job.settings, resources)
        if output:
            _save_results(job, output, sources, metrics, episodes)
    if metrics["eval/reward"] is None:
        raise RunError("The evaluation gave no reward.")
    print_results([json_line(metrics)])


def _with_start_models(job: Job) -> Job:
    """Returns the job with each model NAME@start set to the model that the policy NAME was trained from.

    In a run, NAME@start is a frozen copy of the policy as it was when RL began. Nothing is trained here, so that copy
    would be the policy itself.
    """
    for name in job.task.policies:
        if not job.settings.uses_start_model(name):
            continue
        start_name = name + START_SUFFIX
        # Only a model that raylrl exported records its start.
        start_settings = training_start_settings(job.settings.models[name])
        if start_settings:
            job = job.with_model_settings(start_name, **start_settings)
            say(f"{start_name} is {start_settings['path']}, from which {name} was trained.")
        else:
            say(f"{start_name} is {name} itself. To compare it with another model, set models.{start_name}.path.")
    return job


async def _evaluate(job: Job, sources: list[Source], resources: list[Resources]) -> tuple[Metrics, list[Episode]]:
    """Prepares any raw rows, loads the models, and runs the task on each row. Ray must be connected."""
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            prepared_sources = []
            for source in sources:
                prepared_sources.append(await prepare_source(job, rollouts, source, progress))
            items = rows_for(job, prepared_sources)

            await rollouts.place_roles(resources)  # This waits until the cluster has room for the models.
            progress.show_phase("Loading models")
            await rollouts.start_all_pools()
            with rollouts.autoscaler:  # Replicas are added and removed with the load.
                return await evaluate(job, rollouts, items, progress)


def rows_for(job: Job, sources: list[Source]) -> list[Item]:
    """Returns the rows of `data.eval`, or else the held-out rows of `data.train` that no policy was trained on.

    `rows_to_evaluate` takes no more rows from a source than its `max_rows`, or else `eval.max_rows`, allows.
    """
    ancestors = exported_ancestors(job)  # These are the earlier runs that exported the policies' models.
    if job.settings.data.eval:
        parts = [Part.whole(source) for source in sources]  # A `Part` is a selection of one source's rows.
        say_if_trained_on(parts, ancestors)
        return rows_to_evaluate(job, parts)

    # The rows are split as the ancestors split them, so that the same ones are held out.
    eval_fraction = job.settings.data.eval_fraction
    for ancestor in ancestors:
        if ancestor.split["fraction"]:  # This is the share of its rows that the ancestor held out.
            eval_fraction = ancestor.split["fraction"]
            break
    split_rule = inherited_split_rule(ancestors, eval_fraction)
    parts = divide_by_rank(job, sources, split_rule).evaluated  # Each part has the held-out rows of one source.
    if not any(parts):  # A part without rows is false.
        raise UsageError(f"No row of {sources[-1].path} is held out. To evaluate on it, name it in data.eval.")

    advice = "Name the rows to evaluate on in data.eval."
    for ancestor in ancestors:
        trained_rows = ancestor.trained_identities(job, sources)
        if trained_rows is None:
            raise UsageError(f"The run of {ancestor.name} held out no rows, and may have trained on these. {advice}")
        # This raises, with `advice`, if no row is left.
        parts = without_rows_trained_on(parts, trained_rows, ancestor.name, advice)
    return rows_to_evaluate(job, parts)


def _save_results(job: Job, output: Output, sources: list[Source], metrics: Metrics, episodes: list[Episode]) -> None:
    """Writes the output folder like that of a run which was evaluated at step 0, and never trained."""
    folder = RunFolder(output.local_folder)
    row_counts = {"rows_eval": len(episodes), "rows_skipped": sum(source.skipped_count for source in sources)}
    folder.write_settings(
        job.settings, metadata=row_counts, asked=job.user_settings, sources=settings_types_by_source(job)
    )
    step = 0
    folder.add_metrics({"step": step, **metrics})
    folder.add_samples(step, episodes, "eval")
    folder.write_backlog()  # This finishes any writes that are still queued, and raises if one fails.

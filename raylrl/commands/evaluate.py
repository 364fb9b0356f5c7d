"""`raylrl eval`: a model's figures on the held-out rows, without training."""

import sys

from raylrl.cluster import run_on_cluster
from raylrl.errors import RunError, UsageError
from raylrl.job import Job
from raylrl.records import Episode
from raylrl.report.folder import RunFolder, choose_folder, json_line
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.dataset import Source, check_length, evaluated_part, hold_out_part, read_source, required
from raylrl.stages.evaluation import evaluate
from raylrl.stages.preflight import check_models
from raylrl.stages.preparation import prepared
from raylrl.stages.reward_model import say_if_untrained


def main(job: Job) -> None:
    settings = job.settings
    output = choose_folder(settings, job.spec.code.name) if settings.output else None
    source = read_source(job, settings.data.eval or required(job, "train"), measure=check_length)
    gpus = check_models(job, [*job.task.policies, *job.task.frozen_models()])
    say_if_untrained(job)
    figures, episodes = run_on_cluster(lambda: _evaluate(job, source), gpus)
    if output:
        folder = RunFolder(output, settings, {"rows_eval": len(episodes), "rows_skipped": source.skipped})
        folder.add_metrics({"step": 0, **figures})
        folder.add_samples(0, episodes, "eval")
    if figures["eval/reward"] is None:
        raise RunError("The evaluation gave no reward.")
    sys.stdout.write(json_line(figures))


async def _evaluate(job: Job, source: Source) -> tuple[dict[str, float | None], list[Episode]]:
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            items = (await prepared(job, rollouts, source, progress)).items
            if not job.settings.data.eval:  # The rows that `run` would hold out.
                _, items = hold_out_part(job, items)
            if not items:
                raise UsageError(f"No row of {source.name} is held out. To evaluate on it, name it in data.eval.")
            progress.phase("Loading models")
            await rollouts.open_all()
            return await evaluate(job, rollouts, evaluated_part(job, items), progress)

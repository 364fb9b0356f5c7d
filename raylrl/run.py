"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

A *job* is a task with its settings. A *run* is that job's output folder, and how far the training has come. The
*rollouts* are the workers that run the task, and the engines and judges that it calls. The *policies* are the trained
models. A *source* is one data set.

A run has *stages*: perhaps a *warm-up* (SFT on the task's demonstrations), perhaps the training of a reward model, and
then RL, SFT or DPO. Each stage goes on from the last checkpoint, so a first start, a resume and a restart after a
failure all take the same path through this file.
"""

import sys
from functools import partial

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import training_run_resources
from raylrl.console import print_results, say
from raylrl.report.report import Report, updating_page_and_wandb
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.dataset import Dataset
from raylrl.rows.preparation import prepare_dataset
from raylrl.rows.sources import Source, read_sources
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.output import Output
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.tasks.stages import Stage
from raylrl.training.judge_trial import try_remote_models
from raylrl.training.offline import train_sft_or_dpo
from raylrl.training.pinning import pin_dataset_revisions, pin_model_revisions
from raylrl.training.policies import Policies
from raylrl.training.preflight import check_custom_functions, check_models_can_train, check_rows_have_task_columns
from raylrl.training.restarts import run_with_restarts
from raylrl.training.reward_model import train_reward_model
from raylrl.training.reward_trial import try_rewards
from raylrl.training.rl_stage import RlStage
from raylrl.training.warmup import WarmupBatch, build_warmup_batches, warm_up


def main(job: Job) -> None:
    """Runs each check that needs no model weights, fits the settings to the GPUs, trains, and prints the folder."""
    task_name = job.spec.code.name
    output = Output(job.settings, task_name, may_resume=True)  # This is the run's folder, on disk or in a bucket.
    job = pin_dataset_revisions(job)  # To pin is to fix a Hugging Face Hub repository at its present commit.
    sources = read_sources(job)
    check_custom_functions(job)
    check_models_can_train(job)
    check_rows_have_task_columns(job, *sources)

    job = pin_model_revisions(job)
    job = fit_to_gpus(job)
    job = job.with_verdict_cache_in(output.local_folder)  # A verdict is a judge's answer.

    data_digests = {source.setting_key: source.rows_digest for source in sources}
    run = Run(job, output, data_digests)
    # For each attempt, `run_with_restarts` makes the rollouts and the policies anew, and hands them to `train`.
    train_with_restarts = partial(run_with_restarts, run, partial(train, sources))
    # The lock keeps other runs out of the folder. Meanwhile, report.html and Weights & Biases are kept up to date.
    with run.locked(), updating_page_and_wandb(output):
        run_on_cluster(train_with_restarts, job.settings, training_run_resources(job))
    print_results([output.destination])


async def train(sources: list[Source], run: Run, rollouts: Rollouts, policies: Policies, report: Report) -> None:
    """Goes through the stages that the run has left. Each stage, when it ends, moves `run.stage` on to the next."""
    data = await prepare_dataset(run, sources, rollouts, report.progress)
    if data.is_finished(run.state) and run.is_exported():  # The export is the trained weights, in the folder final/.
        say(f"This run has made its {data.steps} steps. More steps or epochs would extend it.")
        return

    # These come before any weights load, so that a fault in the rows, the reward or a judge shows at once.
    warmup_batches: list[WarmupBatch] = []
    if run.stage is Stage.WARMUP:
        # A run that starts from another's checkpoint needs that run's seeds, to continue its order of rows.
        warmup_batches = build_warmup_batches(run.job, data.train, run.state.earlier_seeds)
    # A run records its split into train and eval rows as it first trains.
    is_new_run = not run.state.has_recorded_split
    if is_new_run and Stage.RL in run.job.roles.stages:
        await try_rewards(run.job, rollouts, data.train)  # This scores a right and an empty reply to a few rows.
        await try_remote_models(run.job, rollouts, data.train)  # This calls each model that is behind a URL.

    await policies.start(data)  # This starts the learners and engines, and restores the last checkpoint.
    if run.stage is Stage.WARMUP:
        await warm_up(run, warmup_batches, data.eval, rollouts, policies, report)
    if run.stage is Stage.REWARD_MODEL:
        await train_reward_model(run, data.train, rollouts, policies, report)
    if run.stage in (Stage.SFT, Stage.DPO):
        await train_sft_or_dpo(run, data, policies, report)
    if run.stage is Stage.RL:
        await train_rl(run, data, rollouts, policies, report)
    await policies.finish()


async def train_rl(run: Run, data: Dataset, rollouts: Rollouts, policies: Policies, report: Report) -> None:
    """The RL loop. Synchronous, overlapped and colocated training are all settings of this one loop."""
    with RlStage(run, data, rollouts, policies, report) as stage:
        await stage.evaluate_if_due(run.state.step)
        for step in stage.remaining_steps():
            episodes = await stage.sample_episodes(step)  # The task samples replies to a batch of rows and scores them.
            async with stage.recording(step, episodes):  # The step is logged as this block ends.
                await stage.update_policies(step, episodes)  # Rewards become advantages, and the learners take a step.
                await stage.sync_weights_if_due(step)  # The engines get the new weights.
            await policies.checkpointer.save_if_due()
            stage.check_guards(episodes)  # This stops a run that is going nowhere, as when all rewards stay equal.
            await stage.evaluate_if_due(step)
        stage.finish()


if __name__ == "__main__":
    from raylrl.commands import cli

    sys.exit(cli.main(["run", *sys.argv[1:]]))

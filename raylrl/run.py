"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

Each stage goes on from the last checkpoint, so a first start, a resume and a restart after a failure are one path.
"""

import sys
from functools import partial

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.resources import run_resources
from raylrl.console import print_results, say
from raylrl.report.report import Report, publishing
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.dataset import Dataset
from raylrl.rows.preparation import prepare_dataset
from raylrl.rows.sources import Source, read_sources
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.output import Output
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.training.batches import batches_with_advantages
from raylrl.training.evaluation import evaluate, value_to_rank_by
from raylrl.training.guards import Guards
from raylrl.training.judge_trial import try_remote_models
from raylrl.training.offline import train_offline
from raylrl.training.policies import Policies
from raylrl.training.preflight import check_columns, check_custom_functions, check_run_models, pin_data, pin_models
from raylrl.training.restarts import run_with_restarts
from raylrl.training.reward_model import train_reward_model
from raylrl.training.reward_trial import try_rewards
from raylrl.training.warmup import sft_batches, warm_up


def main(job: Job) -> None:
    """Runs each check that needs no model weights, sizes the roles for the GPUs, trains, and prints the run folder."""
    output = Output(job.settings, job.spec.code.name, may_resume=True)
    sources = read_sources(job := pin_data(job))
    check_custom_functions(job)
    check_run_models(job)
    check_columns(job, *sources)
    job = fit_to_gpus(pin_models(job)).with_verdict_cache_in(output.local_folder)
    run = Run(job, output, {it.key: it.digest for it in sources})
    with run.locked(), publishing(output):
        # For each attempt, `run_with_restarts` makes the rollouts and the policies anew, and hands them to `train`.
        run_on_cluster(partial(run_with_restarts, run, partial(train, sources)), job.settings, run_resources(job))
    print_results([output.destination])


async def train(sources: list[Source], run: Run, rollouts: Rollouts, policies: Policies, report: Report) -> None:
    data = await prepare_dataset(run, sources, rollouts, report.progress)
    if data.is_finished(run.state) and run.is_exported():
        say(f"This run has made its {data.steps} steps. More steps or epochs would extend it.")
        return
    demonstrations = sft_batches(run.job, data.train, run.state.earlier_seeds) if run.state.stage == "warmup" else []
    if not run.state.has_recorded_split and not run.settings.is_offline:  # Training records it, so this is a new run.
        await try_rewards(run.job, rollouts, data.train)
        await try_remote_models(run.job, rollouts, data.train)
    await policies.start(data)
    if run.state.stage == "warmup":
        await warm_up(run, demonstrations, data.eval, rollouts, policies, report)
    if run.state.stage == "reward_model":
        await train_reward_model(run, data.train, rollouts, policies, report)
    if run.settings.is_offline:
        await train_offline(run, data, policies, report)
    else:
        await train_rl(run, data, rollouts, policies, report)
    await policies.finish()


async def train_rl(run: Run, data: Dataset, rollouts: Rollouts, policies: Policies, report: Report) -> None:
    checkpointer, guards = policies.checkpointer, Guards(run.settings, run.state, data.steps, run.checkpoints)

    async def evaluate_at(step: int) -> None:
        metrics, episodes = await evaluate(run.job, rollouts, data.eval, report.progress)
        report.log_eval(step, metrics, episodes)
        await checkpointer.save_if_best(step, value_to_rank_by(run.settings, metrics, episodes))

    with rollouts.scaling, Buffer(rollouts, data.train, data.rows_to_train, run.state) as buffer:
        if data.eval_due(run.state.step) and not run.state.is_evaluated:
            await evaluate_at(run.state.step)
        report.start_clock()
        for step in range(run.state.step + 1, data.steps + 1):
            metrics = rollouts.scaling.begin_step(steps_left=data.steps - step + 1)  # The pools' replica counts.
            with report.timed("wait"):
                episodes = await buffer.sample_episodes()  # The task scores them, up to `staleness` steps ahead.
            async with policies.updating():
                if buffer.judge_outage:
                    report.log_outage(step, episodes, buffer.judge_outage)
                else:
                    with report.timed("learn"):
                        batches = await batches_with_advantages(episodes, policies, step, data.steps)
                        metrics |= await policies.train(batches, step)
                try:
                    if run.sync_due(step) or data.eval_due(step):
                        with report.timed("sync"):
                            metrics |= await policies.sync_weights(step)
                    metrics |= report.idle_metrics(await rollouts.busy_spans())
                finally:  # The weights have changed, so the step is recorded even if the sync fails.
                    guards.update(report.log_step(step, metrics, episodes), episodes)
                    if not buffer.judge_outage:  # A run that stops during an outage resumes from before it.
                        run.advance(step=step, kl_coefs=policies.kl_coefs, **buffer.state, **guards.state)
            await checkpointer.save_if_due()
            buffer.raise_if_stalled(episodes)
            guards.check()
            if data.eval_due(step):
                await evaluate_at(step)
        if run.state.step < data.steps:  # An outage took the last steps, but was too short to stop the run: it is over.
            run.advance(step=data.steps, is_evaluated=True, **buffer.state)


if __name__ == "__main__":
    from raylrl.commands import cli

    sys.exit(cli.main(["run", *sys.argv[1:]]))

"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

warm-up, then a reward model, if the task has them; then in each step:

rows -> task.rollout -> episodes -> buffer -> learners -> weights, by version -> engines
"""

import sys
from contextlib import AsyncExitStack
from pathlib import Path

from raylrl.cluster import run_on_cluster
from raylrl.data.rows import shuffled_batches
from raylrl.errors import RunError
from raylrl.job import Job
from raylrl.report.folder import RunFolder, choose_folder
from raylrl.report.progress import Progress, say
from raylrl.report.run_report import RunReport
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.refill import Refill
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.dataset import Dataset, Source, check_length, read_source, required, split
from raylrl.stages.evaluation import evaluate
from raylrl.stages.policy import Policy
from raylrl.stages.preflight import check_columns, check_models
from raylrl.stages.preparation import prepared
from raylrl.stages.reward_model import train_reward_model
from raylrl.stages.warmup import warm_up, warmup_steps
from raylrl.waiting import all_of


def main(job: Job) -> None:
    """Checks all that needs no weights, then trains. Prints the run folder."""
    settings, task = job.settings, job.task
    output = choose_folder(settings, job.spec.code.name)
    names = [required(job, "train"), *([settings.data.eval] if settings.data.eval and settings.eval.every else [])]
    sources = [read_source(job, name, measure=check_length) for name in names]
    gpus = check_models(job, [*task.policies, *task.frozen_models()], trained=task.policies)
    check_columns(job, sources[0])
    run_on_cluster(lambda: train(job.keeping_verdicts_in(output), sources, output), gpus)
    print(output)


async def train(job: Job, sources: list[Source], output: Path) -> None:
    async with AsyncExitStack() as stack:
        progress = stack.enter_context(Progress())
        rollouts = await stack.enter_async_context(Rollouts(job, trained=job.task.policies))
        data = split(job, *[await prepared(job, rollouts, source, progress) for source in sources])
        demonstrations = warmup_steps(job, data.train)

        progress.phase("Loading models")
        policies = [await stack.enter_async_context(Policy(name, job)) for name in job.task.policies]
        await all_of([rollouts.open_all(), *(policy.start(rollouts) for policy in policies)])

        say(f"Writing to {output}")
        report = RunReport(RunFolder(output, job.settings, data.counts()), progress, job.task.policies, data.steps)
        await all_of(policy.learner.check_can_write(report.folder.marker) for policy in policies)
        if data.eval and demonstrations and job.settings.eval.before_warmup:
            await all_of(policy.publish(0) for policy in policies)
            report.base_evaluation(*await evaluate(job, rollouts, data.eval, progress))
        await warm_up(job, policies, demonstrations, rollouts, report)
        await all_of(policy.begin_rl() for policy in policies)
        await train_reward_model(job, data.train, rollouts, report)
        try:
            await reinforce(job, data, rollouts, policies, report)
        except RunError:
            if report.steps_done and all(policy.learner.is_idle for policy in policies):
                await save(policies, report)  # The fault is not the learners', and their work need not be lost.
            raise
        await save(policies, report)


async def reinforce(job: Job, data: Dataset, rollouts: Rollouts, policies: list[Policy], report: RunReport) -> None:
    settings, progress, watch = job.settings, report.progress, OutageWatch(job.settings)
    if data.eval:
        report.evaluation(0, *await evaluate(job, rollouts, data.eval, progress))

    report.start_clock()
    batches = shuffled_batches(data.train, settings.batch.prompts, data.rows_to_train, settings.seed)
    refill = Refill(settings, job.task.policies, data.train, rollouts.rollout)
    with Buffer(batches, refill.fill, settings.staleness) as buffer:
        for step in range(1, data.steps + 1):
            with report.timed("Sampling and judging", "time/wait_s"):
                episodes = await buffer.take()

            if outage := watch.cause(episodes):
                report.held_back(step, episodes, outage)
            else:
                with report.timed("Learning", "time/learn_s"):
                    report.add(await all_of(policy.learn(episodes, step, data.steps) for policy in policies))

            is_evaluated = bool(data.eval) and (step % settings.eval.every == 0 or step == data.steps)
            if is_evaluated or step % settings.sync.every == 0:
                with report.timed("Sending weights", "time/sync_s"):
                    report.add(await all_of(policy.publish(step) for policy in policies))
            report.step(step, episodes)

            watch.end_if_lasting(at_last_step=step == data.steps)
            refill.end_if_fruitless(episodes)
            if is_evaluated:
                report.evaluation(step, *await evaluate(job, rollouts, data.eval, progress))


async def save(policies: list[Policy], report: RunReport) -> None:
    report.say_usage()
    report.progress.phase("Saving")
    await all_of(policy.export(report.folder.final) for policy in policies)
    say(f"The weights after step {report.steps_done} are in {report.folder.final}")


if __name__ == "__main__":
    from raylrl import cli

    sys.exit(cli.main(["run", *sys.argv[1:]]))

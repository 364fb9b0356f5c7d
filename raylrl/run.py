"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

warm-up, then a reward model, if the task has them; then in each step:

rows -> task.rollout -> episodes -> buffer -> learners -> weights, by version -> engines
"""

import sys
from contextlib import AsyncExitStack

from raylrl.cluster.claims import Claim
from raylrl.cluster.connection import run_on_cluster
from raylrl.data.rows import shuffled_batches
from raylrl.errors import RunError
from raylrl.job import Job
from raylrl.report.folder import RunFolder
from raylrl.report.output import Output
from raylrl.report.progress import Progress, say
from raylrl.report.run_report import RunReport
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.refill import Refill
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.dataset import Dataset, Source, read_sources, split
from raylrl.stages.evaluation import evaluate
from raylrl.stages.placement import place
from raylrl.stages.policy import Policy
from raylrl.stages.preflight import check_columns, check_run_models
from raylrl.stages.preparation import prepared
from raylrl.stages.reward_model import train_reward_model
from raylrl.stages.warmup import warm_up, warmup_steps
from raylrl.waiting import all_of


def main(job: Job) -> None:
    """Checks all that needs no weights, then trains. Prints the run folder."""
    output, sources, claims = Output(job.settings, job.spec.code.name), read_sources(job), check_run_models(job)
    check_columns(job, sources[0])
    job = job.keeping_verdicts_in(output.local)
    with output.kept_up_to_date():
        run_on_cluster(lambda: train(job, sources, claims, output), job.settings, claims)
    print(output.place)


async def train(job: Job, sources: list[Source], claims: list[Claim], output: Output) -> None:
    async with AsyncExitStack() as stack:
        progress = stack.enter_context(Progress())
        await output.check_seen_by_all_nodes()
        rollouts = await stack.enter_async_context(Rollouts(job, trained=job.task.policies))
        data = split(job, *[await prepared(job, rollouts, source, progress) for source in sources])
        demonstrations = warmup_steps(job, data.train)

        policies = [await stack.enter_async_context(Policy(name, job)) for name in job.task.policies]
        await place(job, claims, rollouts, policies)
        await output.check_seen_by_all_nodes()  # Those that have come since.
        progress.phase("Loading models")
        await all_of([rollouts.open_all(), *(policy.start(rollouts) for policy in policies)])

        say(f"Writing to {output.place}")
        stack.callback(output.begin_last_upload)
        folder = RunFolder(output.local, job.settings, data.counts(), output.place)
        report = RunReport(folder, progress, job.task.policies, data.steps)
        if data.eval and demonstrations and job.settings.eval.before_warmup:
            await all_of(policy.publish(0) for policy in policies)
            report.base_evaluation(*await evaluate(job, rollouts, data.eval, progress))
        await warm_up(job, policies, demonstrations, rollouts, report)
        await all_of(policy.begin_rl() for policy in policies)
        await train_reward_model(job, data.train, rollouts, report)
        try:
            with rollouts.scaling:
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
            report.add([rollouts.scaling.step_begins(steps_left=data.steps - step + 1)])
            with report.timed("Sampling and judging", "time/wait_s"):
                episodes = await buffer.take()

            if outage := watch.cause(episodes):
                report.held_back(step, episodes, outage)
            else:
                with report.timed("Learning", "time/learn_s"), rollouts.scaling.learning():
                    report.add(await all_of(policy.learn(episodes, step, data.steps) for policy in policies))

            is_evaluated = bool(data.eval) and (step % settings.eval.every == 0 or step == data.steps)
            if is_evaluated or step % settings.sync.every == 0 or await rollouts.wants_sync():
                with report.timed("Sending weights", "time/sync_s"), rollouts.scaling.learning():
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

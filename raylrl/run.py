"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

warm-up, then a reward model, if the task has them; then in each step:

rows -> task.rollout -> episodes -> buffer -> learners -> weights, by version -> engines

Each stage goes on from the last checkpoint. A first start, a resume and a restart after a lost role are one path.
"""

import sys

from raylrl.cluster.claims import Claim
from raylrl.cluster.connection import run_on_cluster
from raylrl.console import say
from raylrl.data.rows import shuffled_batches
from raylrl.job import Job
from raylrl.report.output import Output
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.refill import Refill
from raylrl.stages.dataset import Dataset, Source, read_sources, split
from raylrl.stages.evaluation import evaluate
from raylrl.stages.history import History
from raylrl.stages.preflight import check_columns, check_run_models
from raylrl.stages.preparation import kept_in_run
from raylrl.stages.restarts import see_through
from raylrl.stages.reward_model import train_reward_model
from raylrl.stages.training import Training
from raylrl.stages.warmup import warm_up, warmup_steps
from raylrl.waiting import all_of


def main(job: Job) -> None:
    """Checks all that needs no weights, then trains. Prints the run folder."""
    output = Output(job.settings, job.spec.code.name, may_resume=True)
    sources, claims = read_sources(job), check_run_models(job)
    check_columns(job, sources[0])
    job = job.keeping_verdicts_in(output.local)
    history = History(job, output, sources)
    with history.held():
        run_on_cluster(lambda: see_through(job, history, lambda run: train(run, sources, claims)), job.settings, claims)
    print(output.place)


async def train(run: Training, sources: list[Source], claims: list[Claim]) -> None:
    job, state = run.job, run.checkpoints.state
    data = split(job, *await kept_in_run(run, sources)).resumed(state, job.settings)
    if state.stage == "step" and state.step == data.steps and run.history.is_exported():
        say(f"This run has made its {data.steps} steps. More steps or epochs would extend it.")
        return
    demonstrations = warmup_steps(job, data.train) if state.stage == "warmup" else []
    await run.load(claims)
    run.begin(data)

    if state.stage == "warmup":
        await warm_up(run, demonstrations, data.eval)
    if run.checkpoints.state.stage == "reward_model":
        await train_reward_model(run, data.train)
    with run.rollouts.scaling:
        await reinforce(run, data)
    await run.finish()


async def reinforce(run: Training, data: Dataset) -> None:
    settings, rollouts, policies, report = run.job.settings, run.rollouts, run.policies, run.report
    checkpoints, watch = run.checkpoints, OutageWatch(run.job.settings)
    done, rows = checkpoints.state.step, checkpoints.state.rows_trained
    if data.is_evaluated(done, settings) and not checkpoints.state.is_evaluated:
        await evaluate_step(run, data, done)

    report.start_clock()
    batches = shuffled_batches(data.train, settings.batch.prompts, data.rows_to_train, settings.seed, skip=rows)
    refill = Refill(settings, run.job.task.policies, data.train, rollouts.rollout)
    with Buffer(batches, refill.fill, settings.staleness, done=done, in_lockstep=settings.deterministic) as buffer:
        for step in range(done + 1, data.steps + 1):
            report.add([rollouts.scaling.step_begins(steps_left=data.steps - step + 1)])
            with report.timed("Sampling and judging", "time/wait_s"):
                episodes = await buffer.take()
                await run.judges_are_up.wait()
            rows = min(rows + settings.batch.prompts, data.rows_to_train)

            async with checkpoints.step():
                if outage := watch.cause(episodes):
                    report.held_back(step, episodes, outage)
                else:
                    with report.timed("Learning", "time/learn_s"), rollouts.scaling.learning():
                        report.add(await all_of(policy.learn(episodes, step, data.steps) for policy in policies))

                try:
                    # A resumed run's engines start from the checkpoint's weights, so this run's get those too.
                    if step % settings.sync.every == 0 or data.is_evaluated(step, settings) or checkpoints.is_due(step):
                        with report.timed("Sending weights", "time/sync_s"), rollouts.scaling.learning():
                            report.add(await all_of(policy.publish(step) for policy in policies))
                    report.add_busy_spans(await rollouts.busy_spans())
                finally:  # The update is made, and a failed sync must not cost it.
                    figures = report.step(step, episodes)
                    if not outage:  # Or else a resumed run issues these rows again.
                        entropies = run.guards.note_entropies(figures)
                        checkpoints.advance(step=step, rows_trained=rows, first_entropies=entropies)

            watch.end_if_lasting(at_last_step=step == data.steps)
            refill.end_if_fruitless(episodes)
            run.guards.check(figures, episodes, steps=data.steps)
            if data.is_evaluated(step, settings):
                await evaluate_step(run, data, step)
    if checkpoints.state.step < data.steps:  # The last ones made no update.
        checkpoints.advance(step=data.steps, rows_trained=rows, is_evaluated=True)


async def evaluate_step(run: Training, data: Dataset, step: int) -> None:
    figures, episodes = await evaluate(run.job, run.rollouts, data.eval, run.report.progress)
    run.report.evaluation(step, figures, episodes)
    if run.checkpoints.state.step == step:
        await run.checkpoints.evaluated(figures["eval/reward"])


if __name__ == "__main__":
    from raylrl import cli

    sys.exit(cli.main(["run", *sys.argv[1:]]))

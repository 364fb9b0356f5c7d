"""`python -m raylrl.run task=NAME`: the training run, from top to bottom.

warm-up, then a reward model, if the task has them; then in each step:

rows -> task.rollout -> episodes -> buffer -> learners -> weights, by version -> engines

Each stage goes on from the last checkpoint. A first start, a resume and a restart after a lost role are one path.
"""

import sys
from functools import partial

from raylrl.cluster.claims import Claim
from raylrl.cluster.connection import run_on_cluster
from raylrl.console import put_results, say
from raylrl.job import Job
from raylrl.report.output import Output
from raylrl.sizing.fitting import fitted
from raylrl.stages.dataset import Dataset, Source, read_sources, split
from raylrl.stages.history import History
from raylrl.stages.judge_trial import try_remote_models
from raylrl.stages.preflight import check_columns, check_run_models, run_claims
from raylrl.stages.preparation import kept_in_run
from raylrl.stages.restarts import see_through
from raylrl.stages.revisions import pin_data, pin_models
from raylrl.stages.reward_model import train_reward_model
from raylrl.stages.steps import Steps
from raylrl.stages.training import Training
from raylrl.stages.warmup import warm_up, warmup_steps


def main(job: Job) -> None:
    """Checks all that needs no weights, sizes the roles for the GPUs, then trains. Prints the run folder."""
    output = Output(job.settings, job.spec.code.name, may_resume=True)
    sources = read_sources(job := pin_data(job))
    check_run_models(job)
    check_columns(job, sources[0])
    job = fitted(pin_models(job)).keeping_verdicts_in(output.local)
    history, claims = History(job, output, sources), run_claims(job)
    stages = partial(train, sources=sources, claims=claims)
    with history.held():
        run_on_cluster(partial(see_through, job, history, stages), job.settings, claims)
    put_results([output.place])


async def train(run: Training, sources: list[Source], claims: list[Claim]) -> None:
    job, state = run.job, run.checkpoints.state
    data = split(job, *await kept_in_run(run, sources), layout=state.layout).resumed(state, job.settings)
    if data.is_finished(state, job.settings) and run.history.is_exported():
        say(f"This run has made its {data.steps} steps. More steps or epochs would extend it.")
        return
    demonstrations = warmup_steps(job, data.train) if state.stage == "warmup" else []
    if not run.history.last:
        await try_remote_models(job, run.rollouts, data.train)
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
    steps = Steps(run, data)
    await steps.evaluate_if_due(steps.done)
    with steps.buffer() as buffer:  # It samples ahead, within the staleness bound.
        for step in range(steps.done + 1, data.steps + 1):
            episodes = await steps.take(buffer, step)
            async with run.checkpoints.step():
                await steps.learn(episodes, step)
                async with steps.recorded(episodes, step):
                    await steps.publish_if_due(step)
            steps.end_if_stuck(episodes, step)
            await steps.evaluate_if_due(step)
    steps.finish()


if __name__ == "__main__":
    from raylrl import cli

    sys.exit(cli.main(["run", *sys.argv[1:]]))

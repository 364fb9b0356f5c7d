"""The step loop of every stage that samples nothing: the warm-up, the reward model's stage, SFT and DPO."""

from collections.abc import Awaitable, Callable

from raylrl.report.report import Report
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.run import Run
from raylrl.training.guards import Guards


async def train_supervised(
    steps: int,
    take_step: Callable[[int], Awaitable[dict[str, float]]],
    run: Run,
    checkpointer: Checkpointer,
    report: Report,
    *,
    after_step: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """Makes those of the present stage's `steps` that are left, and logs, guards and saves as the RL loop does.

    `take_step` is given a step's number, counted from 1, and returns the step's metrics. It must train on the same
    examples whenever it is given the same number, so that a resumed run equals an unbroken one.
    """
    guards = Guards(run.settings, run.state, steps)
    title = run.stage.value
    # Each step of SFT or DPO prints a line of its own, so its phase need not be printed too.
    prints_each_step = run.stage is run.job.roles.main_stage
    for step in range(run.state.step + 1, steps + 1):
        report.progress.phase(f"{title} {step}/{steps}", is_routine=prints_each_step)
        async with checkpointer.holding_saves():
            metrics = await take_step(step)
            report.log_supervised(run.state.stage, step, metrics)
            run.advance(step=step)
        await checkpointer.save_if_due()
        guards.update(metrics)
        guards.check()
        if after_step:
            await after_step(step)

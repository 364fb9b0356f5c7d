"""The step loop of every stage that samples nothing: SFT, DPO, a reward model's training and the warm-up.

The *warm-up* is SFT on demonstrations, before RL. `run.state` says how far the present stage has come. The *guards*
watch for signs that training is going nowhere, such as a gradient that is not finite.
"""

from collections.abc import Awaitable, Callable

from raylrl.report.report import Report
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.run import Run
from raylrl.training.guards import Guards


async def run_supervised_steps(
    steps: int,
    take_step: Callable[[int], Awaitable[dict[str, float]]],
    run: Run,
    checkpointer: Checkpointer,
    report: Report,
    *,
    after_step: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """Makes the remaining steps of a stage that has `steps` in all. After each, logs, saves if due, and checks guards.

    `take_step` is given a step's number, counted from 1, and returns the step's metrics. It must train on the same
    examples whenever it is given the same number, so that a resumed run equals an unbroken one.
    """
    guards = Guards(run.settings, run.state, steps)
    title = run.stage.value
    # The main stage is the one that the run ends with. If this is that stage, each step prints its metrics. The
    # progress line is then marked as routine, so that it is not printed as well.
    prints_each_step = run.stage is run.job.roles.main_stage
    for step in range(run.state.step + 1, steps + 1):
        report.progress.show_phase(f"{title} {step}/{steps}", is_routine=prints_each_step)
        # No checkpoint may be taken between the update and `advance_state`.
        async with checkpointer.blocking_checkpoints():
            metrics = await take_step(step)
            report.log_supervised(run.state.stage, step, metrics)
            run.advance_state(step=step)
        await checkpointer.save_if_due()
        guards.record_step(metrics)
        guards.warn_or_stop()
        if after_step:
            await after_step(step)

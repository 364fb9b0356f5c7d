"""The step loop of every stage before RL.

To add a stage: name it in `Stage` and `STEP_KEYS` of `raylrl.store.checkpoints`, write its function over this loop as
`warmup.py` does, and call that in `raylrl.run.train`. The stage before it ends with `run.advance(stage=..., step=0)`.
"""

from collections.abc import Awaitable, Callable

from raylrl.report.report import Report
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.run import Run
from raylrl.training.guards import Guards


async def train_supervised(
    title: str,
    steps: int,
    take_step: Callable[[int], Awaitable[dict[str, float]]],
    run: Run,
    checkpointer: Checkpointer,
    report: Report,
) -> None:
    """Calls `take_step` with each step of the present stage that is left, and logs, guards and saves as RL does."""
    guards = Guards(run.settings, run.state, steps)
    for step in range(run.state.step + 1, steps + 1):
        report.progress.phase(f"{title} {step}/{steps}")
        async with checkpointer.step():
            metrics = await take_step(step)
            report.log_supervised(run.state.stage, step, metrics)
            run.advance(step=step)
        await checkpointer.save_if_due()
        guards.update(metrics)
        guards.check()

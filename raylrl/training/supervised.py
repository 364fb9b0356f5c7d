"""The step loop of every stage before RL.

To add a stage, such as DPO, between the warm-up and RL:

1. Add its name, with no hyphen, to `Stage` and at its turn in `STEP_KEYS`, both in `raylrl.store.checkpoints`. Logs,
   checkpoints and resumes follow from that. If only some jobs have it, skip it for the others in `Run.end_stage`.
2. In `raylrl.run.train`, at its turn, write `if run.state.stage == "dpo":`, and under that call:

       async def train_dpo(run, policies, report):
           async def take_step(step):
               return await policies.train({"policy": Batch("dpo", examples_of_step(step), lr)})

           await train_supervised("DPO", steps, take_step, run, policies.checkpointer, report)
           async with policies.checkpointer.step():
               await policies.begin_rl()  # Or RL would start from the warm-up's KL reference, and its engines.
               run.end_stage()
           await policies.checkpointer.save_if_due()

3. A new loss needs a name in `Batch.objective`, and a method in the table of `Trainer.step`.

The warm-up always comes first, even with no steps.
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

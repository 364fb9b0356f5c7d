"""The step loop of every stage that samples nothing.

To add a stage between the warm-up and RL, here one called "rft":

1. Add its name, with no hyphen, to `Stage` and at its turn in `STEP_KEYS`, both in `raylrl.store.checkpoints`. Logs,
   checkpoints and resumes follow from that. If only some jobs have it, skip it for the others in `Run.end_stage`.
2. In `raylrl.run.train`, at the same turn, write `if run.state.stage == "rft": await train_rft(...)`:

       async def train_rft(run, steps: list[list[list[Message]]], policies, report):
           chat = run.job.chat("policy")

           async def take_step(step):  # From 1. A step's examples must depend on its number alone, for a resume.
               ids = [chat.encode_demonstration(conversation) for conversation in steps[step - 1]]
               examples = [Example(np.array(prompt + reply), len(prompt)) for prompt, reply in ids]
               return await policies.train({"policy": Batch("sft", examples, lr=1e-5, step=step)})

           await train_supervised("RFT", len(steps), take_step, run, policies.checkpointer, report)
           async with policies.checkpointer.holding_saves():
               await policies.reset_optimizer_and_reference()  # After any stage that trains a policy. It also syncs.
               run.end_stage()
           await policies.checkpointer.save_if_due()

3. An "sft" batch takes `warmup.lora_dropout` and `warmup.max_grad_norm`. A "weighted_sft" one
   serves any loss over whole sequences, as `raylrl.training.offline` shows for DPO. For another kind, add a name
   to `Batch.kind`, and a method to the table in `Trainer.step`.
4. The page offers its metrics in a menu. To chart one at once, add a line beside the warm-up's in `page/charts.js`.

The warm-up always comes first, even with no steps. `NAME@start` is the policy after the warm-up.
"""

from collections.abc import Awaitable, Callable

from raylrl.report.report import Report
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.checkpoints import RL
from raylrl.store.run import Run
from raylrl.training.guards import Guards


async def train_supervised(
    title: str,
    steps: int,
    take_step: Callable[[int], Awaitable[dict[str, float]]],
    run: Run,
    checkpointer: Checkpointer,
    report: Report,
    *,
    after_step: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """Calls `take_step` with each step of the present stage that is left, and logs, guards and saves as RL does."""
    guards = Guards(run.settings, run.state, steps)
    for step in range(run.state.step + 1, steps + 1):
        # Offline SFT and DPO run in the RL stage's place, where each step already prints a line of its own.
        report.progress.phase(f"{title} {step}/{steps}", is_routine=run.state.stage == RL)
        async with checkpointer.holding_saves():
            metrics = await take_step(step)
            report.log_supervised(run.state.stage, step, metrics)
            run.advance(step=step)
        await checkpointer.save_if_due()
        guards.update(metrics)
        guards.check()
        if after_step:
            await after_step(step)

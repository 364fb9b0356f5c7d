"""The warm-up: SFT on the task's demonstrations, before RL. The learning rate's own warm-up is `lr_ramp_steps`."""

import math
from collections.abc import Sequence
from pathlib import Path

from raylrl.algos.schedules import learning_rate
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.conversation.types import Conversation, Message
from raylrl.data.items import Item
from raylrl.data.order import EarlierSeeds, shuffled_batches
from raylrl.data.sequences import MappedList
from raylrl.errors import PromptTooLong, UsageError
from raylrl.models.files import is_fine_tuned
from raylrl.records import Batch, Example, derive_seed
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.examples import taught, written_example
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.training.evaluation import evaluate
from raylrl.training.policies import Policies
from raylrl.training.policy import Policy
from raylrl.training.supervised import train_supervised

SftBatch = dict[str, list[Example]]


def sft_batches(job: Job, items: Sequence[Item], earlier_seeds: EarlierSeeds = ()) -> list[SftBatch]:
    """Each step's examples, by policy. They are built before any weights load, so a fault shows at once."""
    warmup = job.settings.warmup
    policies = [name for name in job.task.policies if (warmup.steps or warmup.epochs) and _needs_warmup(job, name)]
    if not policies:
        return []
    shown = MappedList((item, it) for item in items if (it := job.of(item.source).task.demonstrations(item.row)))
    if not shown:
        raise UsageError("The warm-up needs demonstrations, and the task gives none. Set warmup.steps=0.")
    rows = warmup.rows * warmup.steps or math.ceil(warmup.epochs * len(shown))
    seed = derive_seed(job.settings.seed, "warm-up")
    earlier = [(derive_seed(earlier_seed, "warm-up"), taken) for earlier_seed, taken in earlier_seeds]
    batches = list(shuffled_batches(range(len(shown)), warmup.rows, rows, seed, earlier_seeds=earlier))
    examples = {
        (index, name): _examples(job, name, *shown[index])
        for index in sorted({index for batch in batches for index in batch})
        for name in policies
    }
    if skipped := sum(it is None for each in examples.values() for it in each):
        say(f"Skipped {skipped} demonstrations that are too long or not valid.")
    return [
        {name: [it for index in batch for it in examples[index, name] if it] for name in policies} for batch in batches
    ]


async def warm_up(
    run: Run, steps: list[SftBatch], held_out: Sequence[Item], rollouts: Rollouts, policies: Policies, report: Report
) -> None:
    """Leaves the policies ready for RL, even if there are no `steps`."""
    settings, checkpointer = run.settings, policies.checkpointer
    if held_out and steps and settings.eval.before_warmup and not (run.state.step or settings.is_offline):
        async with checkpointer.lock:
            await policies.sync_weights(0)
        report.log_base_eval(*await evaluate(run.job, rollouts, held_out, report.progress))

    async def sft_step(step: int) -> dict[str, float]:
        lr = learning_rate(settings.warmup.lr, step, len(steps), schedule=settings.warmup.lr_schedule, ramp_steps=0)
        return await policies.train(
            {name: Batch("sft", it, lr, step=step) for name, it in steps[step - 1].items() if it}
        )

    await train_supervised("Warm-up", len(steps), sft_step, run, checkpointer, report)
    trained = [policy for policy in policies if any(examples.get(policy.name) for examples in steps)]
    exported = [policy for policy in trained if settings.warmup.separate or settings.uses_start_model(policy.name)]
    async with checkpointer.holding_saves():
        if exported:
            report.progress.phase("Saving the warm-up's result")
            await checkpointer.written()  # A learner may be replaced, and must first have written its shards.
            await gather_or_cancel(_export_as_start(policy, run) for policy in exported)
            say(f"The weights after the warm-up are in {run.folder.warmed_up}")
        await policies.reset_optimizer_and_reference()
        run.end_stage(staged=[policy.name for policy in exported], kl_coefs=policies.kl_coefs, earlier_seeds=[])
    await checkpointer.save_if_due()


async def _export_as_start(policy: Policy, run: Run) -> None:
    await policy.export(run.folder.warmed_up, split=run.state.split)
    if await policy.start_rl_from(run.folder.warmed_up):
        await policy.start()


def _needs_warmup(job: Job, name: str) -> bool:
    model = job.settings.models[name]
    if model.warmup is None and is_fine_tuned(model):
        say(f"{name} is fine-tuned already, so it skips the warm-up. To warm it up, set models.{name}.warmup=true.")
        return False
    if model.warmup is None and Path(str(model.path)).is_dir():
        say(f"{name} is warmed up first. If {model.path} is fine-tuned already, set models.{name}.warmup=false.")
    return model.warmup is not False


def _examples(job: Job, name: str, item: Item, shown: dict[str, list[list[Message]]]) -> list[Example | None]:
    """One policy's examples from a row's demonstrations. None stands for one that is skipped."""
    try:
        return [_example(job.of(item.source), name, conversation) for conversation in taught(shown.get(name, []))]
    except PromptTooLong as error:
        raise PromptTooLong(f"Row {item.id}: {error}. Fix it, or set data.on_bad_row=skip.") from None
    except ValueError as error:
        if job.of(item.source).settings.data.on_bad_row == "skip":
            return [None]
        raise UsageError(f"Row {item.id}: {error}. Fix it, or set data.on_bad_row=skip.") from None


def _example(job: Job, name: str, conversation: Conversation) -> Example | None:
    try:
        return written_example(job, name, conversation, job.settings.warmup.max_tokens or math.inf)
    except PromptTooLong:
        if job.settings.data.skips_long_rows:
            return None
        raise

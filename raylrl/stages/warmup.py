"""Supervised steps on the task's demonstrations, before RL."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raylrl.algos.schedules import learning_rate
from raylrl.console import say
from raylrl.data.items import Item, Mapped
from raylrl.data.order import shuffled_batches
from raylrl.errors import PromptTooLong, UsageError
from raylrl.job import Job
from raylrl.messages import Message, as_message, as_messages
from raylrl.models.files import is_fine_tuned
from raylrl.records import Batch, Example, derive_seed
from raylrl.stages.evaluation import evaluate
from raylrl.stages.policy import Policy
from raylrl.stages.reward_model import untrained_reward_model
from raylrl.stages.training import Training
from raylrl.waiting import all_of

WarmupStep = dict[str, list[Example]]


def warmup_steps(job: Job, items: Sequence[Item]) -> list[WarmupStep]:
    """Each step's examples, by policy. They are built before any weights load, so a fault shows at once."""
    warmup = job.settings.warmup
    pupils = [name for name in job.task.policies if (warmup.steps or warmup.epochs) and _needs_warmup(job, name)]
    if not pupils:
        return []
    shown = Mapped((item, it) for item in items if (it := job.task.demonstrations(item.row)))
    if not shown:
        raise UsageError("The warm-up needs demonstrations, and the task gives none. Set warmup.steps=0.")
    rows = warmup.rows * warmup.steps or math.ceil(warmup.epochs * len(shown))
    batches = list(shuffled_batches(range(len(shown)), warmup.rows, rows, derive_seed(job.settings.seed, "warm-up")))
    examples = {
        (index, name): [_example(job, name, shown[index][0], it) for it in shown[index][1].get(name, [])]
        for index in sorted({index for batch in batches for index in batch})
        for name in pupils
    }
    if skipped := sum(it is None for each in examples.values() for it in each):
        say(f"Skipped {skipped} demonstrations that are too long.")
    return [
        {name: [it for index in batch for it in examples[index, name] if it] for name in pupils} for batch in batches
    ]


async def warm_up(run: Training, steps: list[WarmupStep], held_out: Sequence[Item]) -> None:
    """Leaves the policies ready for RL, even if there are no `steps`."""
    settings, checkpoints, report = run.job.settings, run.checkpoints, run.report
    if held_out and steps and settings.eval.before_warmup and not checkpoints.state.step:
        async with checkpoints.turn:
            await all_of(policy.publish(0) for policy in run.policies)
        report.base_evaluation(*await evaluate(run.job, run.rollouts, held_out, report.progress))
    for number in range(checkpoints.state.step + 1, len(steps) + 1):
        report.progress.phase(f"Warm-up {number}/{len(steps)}")
        lr = learning_rate(settings.warmup.lr, number, len(steps), schedule=settings.warmup.lr_schedule, ramp_steps=0)
        batches = {
            it: Batch("sft", each, lr, step=number) for it in run.policies if (each := steps[number - 1].get(it.name))
        }
        async with checkpoints.step():
            results = zip(batches, await all_of(it.learner.step(batch) for it, batch in batches.items()), strict=True)
            figures = {f"{it.name}/{key}": value for it, result in results for key, value in result.items()}
            report.warmup_step(number, figures)
            checkpoints.advance(step=number)
        run.guards.check(figures, steps=len(steps))
    await _close(run, [policy for policy in run.policies if any(examples.get(policy.name) for examples in steps)])


async def _close(run: Training, taught: list[Policy]) -> None:
    settings, folder = run.job.settings, run.report.folder.warmed_up
    kept = [policy for policy in taught if settings.warmup.separate or settings.starts_as(policy.name)]
    async with run.checkpoints.step():
        if kept:
            run.report.progress.phase("Saving the warm-up's result")
            await run.checkpoints.settle()  # A learner may be replaced, and must first have written its shards.
            await all_of(policy.close_stage(folder) for policy in kept)
            say(f"The weights after the warm-up are in {folder}")
        await all_of(policy.begin_rl() for policy in run.policies)
        stage = "reward_model" if untrained_reward_model(run.job) else "step"
        run.checkpoints.advance(stage=stage, step=0, staged=[policy.name for policy in kept])


def _needs_warmup(job: Job, name: str) -> bool:
    model = job.settings.models[name]
    if model.warmup is None and is_fine_tuned(model):
        say(f"{name} is fine-tuned already, so it skips the warm-up. To warm it up, set models.{name}.warmup=true.")
        return False
    if model.warmup is None and Path(str(model.path)).is_dir():
        say(f"{name} is warmed up first. If {model.path} is fine-tuned already, set models.{name}.warmup=false.")
    return model.warmup is not False


def _example(job: Job, name: str, item: Item, conversation: list[Message]) -> Example | None:
    """None if it is to be skipped for its length."""
    chat = job.chat(name)
    if len(conversation) < 2 or conversation[-1]["role"] != "assistant":
        raise UsageError(f"Row {item.id}: a demonstration must be a prompt and then an assistant message.")
    try:
        conversation = [
            *as_messages(conversation[:-1], reasoning=True),
            as_message(conversation[-1], len(conversation), reasoning=True),
        ]
    except ValueError as error:
        raise UsageError(f"Row {item.id}: in its demonstration, {error}.") from None
    try:
        prompt, reply = chat.encode_prompt(conversation[:-1]), chat.encode_last(conversation)
        length: float = len(prompt) + len(reply)
    except PromptTooLong:
        length = math.inf
    if length > (job.settings.warmup.max_tokens or math.inf):
        return None
    if length <= chat.max_length:
        return Example(np.array(prompt + reply, np.int32), len(prompt))
    if job.settings.data.skips_long_rows:
        return None
    raise PromptTooLong(
        f"Row {item.id}: its demonstration exceeds models.{name}.max_model_len ({chat.max_length}). "
        "Fix it, or set data.on_bad_row=skip."
    )

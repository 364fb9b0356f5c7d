"""Supervised steps on the task's demonstrations, before RL."""

import numpy as np

from raylrl.algos.schedules import learning_rate
from raylrl.data.rows import Item, shuffled_batches
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.records import Batch, Example, Message, derive_seed
from raylrl.report.run_report import RunReport
from raylrl.stages.policy import Policy
from raylrl.waiting import all_of

WarmupStep = dict[str, list[Example]]


def warmup_steps(job: Job, items: list[Item]) -> list[WarmupStep]:
    """Each step's examples, by policy. They are built before any weights load, so a fault shows at once."""
    warmup = job.settings.warmup
    if not warmup.steps:
        return []
    shown = [(item, it) for item in items if (it := job.task.demonstrations(item.row))]
    if not shown:
        raise UsageError("warmup.steps needs demonstrations, and the task gives none. Set warmup.steps=0.")
    seed = derive_seed(job.settings.seed, "warm-up")
    return [
        {
            name: [_example(job, name, item, it) for item, by_policy in batch for it in by_policy.get(name, [])]
            for name in job.task.policies
        }
        for batch in shuffled_batches(shown, warmup.rows, warmup.rows * warmup.steps, seed)
    ]


async def warm_up(job: Job, policies: list[Policy], steps: list[WarmupStep], report: RunReport) -> None:
    warmup = job.settings.warmup
    for number, examples in enumerate(steps, 1):
        report.progress.phase(f"Warm-up {number}/{len(steps)}")
        taught = [policy for policy in policies if examples[policy.name]]
        lr = learning_rate(warmup.lr, number, len(steps), schedule=warmup.lr_schedule, ramp_steps=0)
        results = await all_of(it.learner.step(Batch("sft", examples[it.name], lr)) for it in taught)
        pairs = zip(taught, results, strict=True)
        report.warmup_step(number, {f"{it.name}/{key}": value for it, result in pairs for key, value in result.items()})


def _example(job: Job, name: str, item: Item, conversation: list[Message]) -> Example:
    chat = job.chat(name)
    if len(conversation) < 2 or conversation[-1]["role"] != "assistant":
        raise UsageError(f"Row {item.id}: a demonstration must be a prompt and then an assistant message.")
    prompt, reply = chat.encode_prompt(conversation[:-1]), chat.encode_reply(conversation[-1]["content"])
    if len(prompt) + len(reply) > chat.max_length:
        raise UsageError(f"Row {item.id}: its demonstration exceeds models.{name}.max_model_len ({chat.max_length}).")
    return Example(np.array(prompt + reply, np.int32), len(prompt))

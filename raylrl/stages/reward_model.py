"""Trains the task's reward model on the pairs that the task builds, and then hosts it as a scorer."""

import math
import random
from typing import Any

from raylrl.algos.schedules import learning_rate
from raylrl.cluster.claims import learner_claim, pool_claim
from raylrl.cluster.room import wait_for_room
from raylrl.data.rows import Item, shuffled_batches
from raylrl.errors import RunError
from raylrl.job import Job
from raylrl.learner.group import LearnerGroup
from raylrl.models.files import is_reward_model
from raylrl.records import derive_seed
from raylrl.report.progress import say
from raylrl.report.run_report import RunReport
from raylrl.rollout.rollouts import Rollouts
from raylrl.storage import within
from raylrl.waiting import all_of


def untrained_reward_model(job: Job) -> str | None:
    """Its name, unless the task has none or the user has named one that is trained."""
    name = job.task.reward_model
    model = job.settings.models[name] if name else None
    return name if model and model.is_hosted and not is_reward_model(str(model.path)) else None


def say_if_untrained(job: Job) -> None:
    """For the commands that train nothing."""
    if name := untrained_reward_model(job):
        say(f"models.{name}.path is no trained reward model, so rewards go without its score. A run writes one.")


async def train_reward_model(job: Job, items: list[Item], rollouts: Rollouts, report: RunReport) -> None:
    name = untrained_reward_model(job)
    if not name:
        return
    settings, model = job.settings.reward_model, job.settings.models[name]
    seed = derive_seed(job.settings.seed, "reward model")
    rows = random.Random(seed).sample(items, min(settings.max_rows or len(items), len(items)))
    learner, destination = LearnerGroup(name, job.settings, stop_ids=None), within(report.folder.stages, name)
    await wait_for_room([learner_claim(job.settings, name)], job.settings.timeouts.start_s, say)
    try:
        sampling = (rollouts.preferences(item, f"pairs-{number}") for number, item in enumerate(rows))
        found: Any = (await all_of([report.progress.each("Building pairs", sampling), learner.start()]))[0]
        pairs = [(chosen, rejected) for each in found for chosen, rejected in each if chosen != rejected]
        if not pairs:
            raise RunError(
                f"{len(rows)} rows gave no pair of different texts to train {name} on. "
                f"Give rows that the task can build pairs from, or a trained reward model as models.{name}.path."
            )
        report.folder.add_pairs(pairs)
        batches = list(shuffled_batches(pairs, settings.pairs, math.ceil(settings.epochs * len(pairs)), seed))
        for step, batch in enumerate(batches, 1):
            report.progress.phase(f"Reward model {step}/{len(batches)}")
            lr = learning_rate(model.lr, step, len(batches), schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
            figures = await learner.call("step", batch, lr)
            report.reward_model_step(step, {f"{name}/{key}": it for key, it in figures.items()})
        await learner.call("export", destination)
    finally:
        await learner.stop()
    say(f"The reward model, trained on {len(pairs)} pairs, is in {destination}")
    await rollouts.replace(name, job.with_model(name, path=destination).settings.models[name])
    await wait_for_room([pool_claim(job.settings, name)], job.settings.timeouts.start_s, say)
    await rollouts.open([name])

"""Trains the task's reward model on the pairs that the task builds, and then hosts it as a scorer."""

import math
import random
from collections.abc import Sequence
from typing import Any

from raylrl.algos.schedules import learning_rate
from raylrl.cluster.claims import learner_claim, pool_claim
from raylrl.cluster.room import wait_for_room
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.errors import RunError
from raylrl.job import Job
from raylrl.learner.group import LearnerGroup
from raylrl.models.files import is_reward_model
from raylrl.records import derive_seed
from raylrl.recovery.retries import until_stored
from raylrl.stages.training import Training
from raylrl.storage import within
from raylrl.waiting import all_of


def untrained_reward_model(job: Job) -> str | None:
    """Its name, unless the task has none or the user has named one that is trained."""
    name = job.task.reward_model
    model = job.settings.models[name] if name else None
    return name if model and model.is_hosted and not is_reward_model(model) else None


def say_if_untrained(job: Job) -> None:
    """For the commands that train nothing."""
    if name := untrained_reward_model(job):
        say(f"models.{name}.path is no trained reward model, so rewards go without its score. A run writes one.")


async def train_reward_model(run: Training, items: Sequence[Item]) -> None:
    job, checkpoints, report = run.job, run.checkpoints, run.report
    name, start_s = str(job.task.reward_model), job.settings.timeouts.start_s
    settings, model = job.settings.reward_model, job.settings.models[name]
    seed = derive_seed(job.settings.seed, "reward model")
    rows = random.Random(seed).sample(items, min(settings.max_rows or len(items), len(items)))
    await wait_for_room([learner_claim(job.settings, name)], start_s, say)
    learner = await run.roles.enter_async_context(LearnerGroup(name, job.settings, stop_ids=None))
    pairs: Any = (await all_of([_pairs(run, rows, name), learner.start()]))[0]
    async with checkpoints.step():
        checkpoints.reward_learners[name] = learner
        await checkpoints.restore(name)

    batches = list(shuffled_batches(pairs, settings.pairs, math.ceil(settings.epochs * len(pairs)), seed))
    for step in range(checkpoints.state.step + 1, len(batches) + 1):
        report.progress.phase(f"Reward model {step}/{len(batches)}")
        lr = learning_rate(model.lr, step, len(batches), schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
        async with checkpoints.step():
            figures = {f"{name}/{key}": it for key, it in (await learner.call("step", batches[step - 1], lr)).items()}
            report.reward_model_step(step, figures)
            checkpoints.advance(step=step)
        run.guards.check(figures, steps=len(batches))

    async with checkpoints.step():
        destination = within(report.folder.stages, name)
        await until_stored(lambda: learner.call("export", destination), job.settings.timeouts.storage_s)
        await checkpoints.settle()
        await checkpoints.reward_learners.pop(name).stop()
        checkpoints.advance(stage="step", step=0)
    say(f"The reward model, trained on {len(pairs)} pairs, is in {destination}")
    await run.serve_trained(name)
    await wait_for_room([pool_claim(job.settings, name)], start_s, say)
    await run.rollouts.open([name])


async def _pairs(run: Training, rows: Sequence[Item], name: str) -> list[tuple[str, str]]:
    if pairs := run.report.folder.pairs():
        return pairs
    sampling = (run.rollouts.preferences(item, f"pairs-{number}") for number, item in enumerate(rows))
    found = await run.report.progress.each("Building pairs", sampling)
    pairs = [(chosen, rejected) for each in found for chosen, rejected in each if chosen != rejected]
    if not pairs:
        raise RunError(
            f"{len(rows)} rows gave no pair of different texts to train {name} on. "
            f"Give rows that the task can build pairs from, or a trained reward model as models.{name}.path."
        )
    run.report.folder.add_pairs(pairs)
    return pairs

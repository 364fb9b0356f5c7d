"""Trains the task's reward model on the pairs that the task builds, and then hosts it as a scorer."""

import math
import random
from collections.abc import Sequence
from typing import Any

from raylrl.algos.schedules import learning_rate
from raylrl.cluster.placement import wait_for_room
from raylrl.cluster.resources import learner_resources, pool_resources
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.errors import RunError
from raylrl.filesystem import join_path, retry_until_stored
from raylrl.records import derive_seed
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.training.policies import Policies
from raylrl.training.supervised import train_supervised


def say_if_untrained(job: Job) -> None:
    """A note for the commands that train nothing."""
    if name := job.untrained_reward_model():
        say(f"models.{name}.path is no trained reward model, so rewards go without its score. A run writes one.")


async def train_reward_model(
    run: Run, items: Sequence[Item], rollouts: Rollouts, policies: Policies, report: Report
) -> None:
    name, checkpointer, start_s = str(run.job.task.reward_model), policies.checkpointer, run.settings.timeouts.start_s
    settings, model = run.settings.reward_model, run.settings.models[name]
    seed = derive_seed(run.settings.seed, "reward model")
    rows = random.Random(seed).sample(items, min(settings.max_rows or len(items), len(items)))
    await wait_for_room([learner_resources(run.settings, name)], start_s)
    learner = await policies.new_reward_learner(name)
    pairs: Any = (await gather_or_cancel([_pairs(run, rows, name, rollouts, report), learner.start()]))[0]
    async with checkpointer.holding_saves():
        policies.reward_learners[name] = learner
        await checkpointer.restore(name)
    batches = list(shuffled_batches(pairs, settings.pairs, math.ceil(settings.epochs * len(pairs)), seed))

    async def preference_step(step: int) -> dict[str, float]:
        lr = learning_rate(model.lr, step, len(batches), schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
        return {f"{name}/{key}": it for key, it in (await learner.call("step", batches[step - 1], lr)).items()}

    await train_supervised("Reward model", len(batches), preference_step, run, checkpointer, report)
    async with checkpointer.holding_saves():
        destination = join_path(run.folder.stages, name)
        await retry_until_stored(lambda: learner.call("export", destination), run.settings.timeouts.storage_s)
        await checkpointer.written()
        await policies.reward_learners.pop(name).stop()
        run.end_stage()
    await checkpointer.save_if_due()
    say(f"The reward model, trained on {len(pairs)} pairs, is in {destination}")
    await policies.serve_reward_model(name)
    await wait_for_room([] if run.settings.takes_turns(name) else [pool_resources(run.settings, name)], start_s)
    await rollouts.start(name)


async def _pairs(
    run: Run, rows: Sequence[Item], name: str, rollouts: Rollouts, report: Report
) -> list[tuple[str, str]]:
    if pairs := run.folder.pairs():
        return pairs
    sampling = (rollouts.preferences(item, f"pairs-{number}") for number, item in enumerate(rows))
    found = await report.progress.each("Building pairs", sampling)
    pairs = [(chosen, rejected) for each in found for chosen, rejected in each if chosen != rejected]
    if not pairs:
        raise RunError(
            f"{len(rows)} rows gave no pair of different texts to train {name} on. "
            f"Give rows that the task can build pairs from, or a trained reward model as models.{name}.path."
        )
    run.folder.add_pairs(pairs)
    return pairs

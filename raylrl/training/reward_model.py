"""The reward model's stage: trains the task's reward model on pairs that the task builds, and then serves it.

A pair is a chosen text and a rejected one. The trained model runs as a *scorer*, an actor that the task calls in RL.
A *job* is a task with its settings, and an `Item` is a data row with its id. No checkpoint is taken within
`checkpointer.blocking_checkpoints()`.

A *stage* is one phase of a run, and this stage comes before RL. A *learner* is the processes that train a model, and a
*pool* is the replicas that serve one. `rollouts.preferences` has a rollout worker run the task to get a row's pairs.
"""

import math
import random
from collections.abc import Sequence
from functools import partial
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
from raylrl.learner.group import LearnerGroup
from raylrl.records import derive_seed
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.training.policies import Policies
from raylrl.training.supervised import run_supervised_steps

Pair = tuple[str, str]  # The chosen text, and the rejected one.


def warn_if_reward_model_is_untrained(job: Job) -> None:
    """Warns if the task's reward model has not been trained yet. This is for commands that do not train it."""
    name = job.roles.reward_model_to_train
    if name:
        say(f"models.{name}.path is no trained reward model, so rewards go without its score. A run writes one.")


async def train_reward_model(
    run: Run, items: Sequence[Item], rollouts: Rollouts, policies: Policies, report: Report
) -> None:
    """Builds pairs from `items`, trains the reward model on them, and starts its scorer."""
    name = str(run.job.task.reward_model)
    stage_settings = run.settings.reward_model
    model = run.settings.models[name]
    checkpointer = policies.checkpointer
    seed = derive_seed(run.settings.seed, "reward model")
    row_count = min(stage_settings.max_rows or len(items), len(items))
    rows = random.Random(seed).sample(items, row_count)

    # The learner loads while the pairs are built.
    await wait_for_room([learner_resources(run.settings, name)], run.settings.timeouts.start_s)
    learner = await policies.new_reward_learner(name)
    results: list[Any] = await gather_or_cancel([_build_pairs(run, rows, name, rollouts, report), learner.start()])
    pairs: list[Pair] = results[0]
    async with checkpointer.blocking_checkpoints():
        policies.reward_learners[name] = learner  # From here on, checkpoints include the reward model.
        await checkpointer.restore(name)  # This does nothing unless the run resumes within this stage.

    pairs_over_all_epochs = math.ceil(stage_settings.epochs * len(pairs))
    pairs_per_step = stage_settings.pairs
    batches = list(shuffled_batches(pairs, pairs_per_step, pairs_over_all_epochs, seed))

    async def take_step(step: int) -> dict[str, float]:
        lr = learning_rate(model.lr, step, len(batches), schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
        metrics = await learner.call("step", batches[step - 1], lr)
        return {f"{name}/{key}": value for key, value in metrics.items()}

    await run_supervised_steps(len(batches), take_step, run, checkpointer, report)
    destination = await _export_and_end_stage(run, name, learner, policies)
    say(f"The reward model, trained on {len(pairs)} pairs, is in {destination}")
    await _start_scorer(run, name, rollouts, policies)


async def _build_pairs(run: Run, rows: Sequence[Item], name: str, rollouts: Rollouts, report: Report) -> list[Pair]:
    """Returns the task's pairs for `rows`. The run folder keeps them, so that a resume trains on the same ones."""
    stored_pairs = run.folder.read_pairs()
    if stored_pairs:
        return stored_pairs
    calls = (rollouts.preferences(item, episode_id=f"pairs-{number}") for number, item in enumerate(rows))
    pairs = []
    for pairs_of_row in await report.progress.gather_with_count("Building pairs", calls):
        for chosen, rejected in pairs_of_row:
            if chosen != rejected:
                pairs.append((chosen, rejected))
    if not pairs:
        raise RunError(
            f"{len(rows)} rows gave no pair of different texts to train {name} on. "
            f"Give rows that the task can build pairs from, or a trained reward model as models.{name}.path."
        )
    run.folder.add_pairs(pairs)
    return pairs


async def _export_and_end_stage(run: Run, name: str, learner: LearnerGroup, policies: Policies) -> str:
    """Exports the reward model, stops its learner, and moves the run on to RL. Returns where the export is."""
    checkpointer = policies.checkpointer
    destination = join_path(run.folder.stages_folder, name)
    async with checkpointer.blocking_checkpoints():
        await retry_until_stored(partial(learner.call, "export", destination), run.settings.timeouts.storage_s)
        await checkpointer.wait_for_write()  # The learner may still be writing its part of a checkpoint.
        del policies.reward_learners[name]
        await learner.stop()
        run.end_stage()
    await checkpointer.save_if_due()
    return destination


async def _start_scorer(run: Run, name: str, rollouts: Rollouts, policies: Policies) -> None:
    """Starts the trained reward model's scorer, on the resources that its learner has freed."""
    await policies.point_scorer_at_trained_weights(name)
    if not run.settings.is_colocated(name):  # A colocated scorer goes on GPUs that the run holds already.
        await wait_for_room([pool_resources(run.settings, name)], run.settings.timeouts.start_s)
    await rollouts.start_pool(name)

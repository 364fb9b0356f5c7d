"""Times each stage of a step while all other parts of the run are idle.

The judge answers at once, and each program in the sandbox prints one number. `measure` starts this same file as a
program, which is the `raylrl` command with `time_each_stage` in place of its RL loop.
"""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.bench import time_columns
from benchmarks.speed.work import Work
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands import cli
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.training.batches import batches_with_advantages
from tests.support.judge import ScriptedJudge

WORK = Work(prompts=4, group_size=5, prompt_tokens=400, new_tokens=32)
TASK = Path(__file__).parent / "tasks/one_stage.py"
STAGES = ("sampling", "judging", "sandbox", "learner", "sync", "checkpoint_pause", "checkpoint_write")


def measure(bench):
    """Yields a row for each stage."""
    with ScriptedJudge() as judge:
        judge.script = lambda request: '{"score": 1}'
        # Checkpoints must be turned on, but none may fall due, as `time_each_stage` takes them itself.
        words = [f"models.judge.url={judge.url}", "checkpoint.every=1000000", "checkpoint.keep=1"]
        run = bench.time_steps(WORK, bench.repeats, *words, task=TASK, module=__name__)
        judge.shutdown()
    for stage in STAGES:
        seconds = run.seconds(stage)
        yield {"stage": stage, **time_columns(seconds), "replies_per_s": WORK.replies / median(seconds)}


async def time_each_stage(run, data, rollouts, policies, report):
    """Stands in for `raylrl.run.train_rl`. It goes through the stages one at a time, and logs only their times."""
    row_batches = shuffled_batches(data.train, size=run.settings.batch.prompts, total=data.rows_to_train, seed=0)
    for step, items in enumerate(row_batches, start=1):
        metrics = {"step": step}
        with _timed("sampling", metrics):
            episodes = await _run_task(rollouts, items, "sampling", step)
        with _timed("judging", metrics):
            await _run_task(rollouts, items, "judging", step)
        with _timed("sandbox", metrics):
            await _run_task(rollouts, items, "sandbox", step)

        async with policies.checkpointer.lock:
            with _timed("learner", metrics):
                batches = await batches_with_advantages(episodes, policies, step, data.steps)
                await policies.train(batches, version=step)
            with _timed("sync", metrics):
                await policies.sync_weights(version=step)
            run.advance_state(step=step)
            with _timed("checkpoint_pause", metrics):  # Training waits only while the learners copy their state.
                await policies.checkpointer.begin_save()
            with _timed("checkpoint_write", metrics):
                await policies.checkpointer.wait_for_write()
        run.folder.add_metrics(metrics)


async def _run_task(rollouts, items, stage, step):
    """Has the task do one stage's work for all rows at once, and returns the episodes. An item is a row with its id."""
    calls = []
    for index, item in enumerate(items):
        item_with_stage = Item(item.id, item.row | {"stage": stage})
        calls.append(rollouts.rollout(item_with_stage, episode_id=f"{stage}-{step}-{index}"))
    episodes = await gather_or_cancel(calls)
    failures = [episode.abort_reason for episode in episodes if episode.abort_reason]
    assert not failures, failures
    return episodes


@contextmanager
def _timed(stage, metrics):
    """Adds the time that the block takes to `metrics`, under the stage's name."""
    started_at = time.monotonic()
    yield
    metrics[f"time/{stage}_s"] = time.monotonic() - started_at


if __name__ == "__main__":
    with patch("raylrl.run.train_rl", time_each_stage):
        sys.exit(cli.main())

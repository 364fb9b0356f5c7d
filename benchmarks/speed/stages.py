"""Each stage of a step, with all other roles idle. The judge answers at once, and each program prints one number."""

import sys
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.bench import spread
from benchmarks.speed.work import Work
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands import cli
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.training.batches import batches_with_advantages
from tests.support.judge import ScriptedJudge

WORK, TASK = Work(4, 5, 400, 32), Path(__file__).parent / "tasks/one_stage.py"
STAGES = "sampling", "judging", "sandbox", "learner", "sync", "checkpoint_pause", "checkpoint_write"


def measure(bench, work=WORK):
    with ScriptedJudge() as judge:
        judge.script = lambda request: '{"score": 1}'
        words = f"models.judge.url={judge.url}", "checkpoint.every=1000000", "checkpoint.keep=1"
        run = bench.timed(work, bench.repeats, *words, task=TASK, module=__name__)
        judge.shutdown()
    for stage in STAGES:
        yield {"stage": stage, **spread(run.seconds(stage)), "replies_per_s": work.replies / median(run.seconds(stage))}


async def in_turns(run, data, rollouts, policies, report):
    """Stands in for the loop of `raylrl.run`."""

    async def learn(episodes, step):
        await policies.train(await batches_with_advantages(episodes, policies, step, data.steps), step)

    batches = shuffled_batches(data.train, run.settings.batch.prompts, data.rows_to_train, seed=0)
    for step, items in enumerate(batches, 1):
        metrics = {"step": step}
        episodes = await _timed(metrics, "sampling", _episodes(rollouts, items, "sampling", step))
        for stage in ("judging", "sandbox"):
            await _timed(metrics, stage, _episodes(rollouts, items, stage, step))
        async with policies.checkpointer.lock:
            await _timed(metrics, "learner", learn(episodes, step))
            await _timed(metrics, "sync", policies.sync_weights(step))
            run.advance(step=step)
            await _timed(metrics, "checkpoint_pause", policies.checkpointer.begin_save())
            await _timed(metrics, "checkpoint_write", policies.checkpointer.written())
        run.folder.add_metrics(metrics)


async def _episodes(rollouts, items, stage, step):
    staged = [Item(it.id, it.row | {"stage": stage}) for it in items]
    episodes = await gather_or_cancel(
        rollouts.rollout(it, f"{stage}-{step}-{index}") for index, it in enumerate(staged)
    )
    assert not any(it.failure for it in episodes), [it.failure for it in episodes]
    return episodes


async def _timed(metrics, stage, work):
    started, result = time.monotonic(), await work
    metrics[f"time/{stage}_s"] = time.monotonic() - started
    return result


if __name__ == "__main__":
    with patch("raylrl.run.train_rl", in_turns):
        sys.exit(cli.main())

"""Each stage of a step, with all other roles idle. The judge answers at once, and each program prints one number."""

import sys
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.bench import spread
from benchmarks.speed.work import Work
from raylrl import cli
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.waiting import all_of
from tests.support.judge import ScriptedJudge

WORK, TASK = Work(4, 5, 400, 32), Path(__file__).with_name("stage_task.py")
STAGES = "sampling", "judging", "sandbox", "learner", "sync", "checkpoint_pause", "checkpoint_write"


def measure(bench, work=WORK):
    with ScriptedJudge() as judge:
        judge.script = lambda request: '{"score": 1}'
        words = f"models.judge.url={judge.url}", "checkpoint.every=1000000", "checkpoint.keep=1"
        run = bench.timed(work, bench.repeats, *words, task=TASK, module=__name__)
        judge.shutdown()
    for stage in STAGES:
        yield {"stage": stage, **spread(run.seconds(stage)), "replies_per_s": work.replies / median(run.seconds(stage))}


async def in_turns(run, data):
    """Stands in for the loop of `raylrl.run`."""
    (policy,), checkpoints = run.policies, run.checkpoints
    batches = shuffled_batches(data.train, run.job.settings.batch.prompts, data.rows_to_train, seed=0)
    for step, items in enumerate(batches, 1):
        figures = {"step": step}
        episodes = await _timed(figures, "sampling", _episodes(run, items, "sampling", step))
        for stage in ("judging", "sandbox"):
            await _timed(figures, stage, _episodes(run, items, stage, step))
        async with checkpoints.turn:
            await _timed(figures, "learner", policy.learn(episodes, step, data.steps))
            await _timed(figures, "sync", policy.publish(step))
            checkpoints.advance(step=step)
            await _timed(figures, "checkpoint_pause", checkpoints.commit())
            await _timed(figures, "checkpoint_write", checkpoints.settle())
        run.report.folder.add_metrics(figures)


async def _episodes(run, items, stage, step):
    staged = [Item(it.id, it.row | {"stage": stage}) for it in items]
    episodes = await all_of(run.rollouts.rollout(it, f"{stage}-{step}-{index}") for index, it in enumerate(staged))
    assert not any(it.failure for it in episodes), [it.failure for it in episodes]
    return episodes


async def _timed(figures, stage, work):
    started, result = time.monotonic(), await work
    figures[f"time/{stage}_s"] = time.monotonic() - started
    return result


if __name__ == "__main__":
    with patch("raylrl.run.reinforce", in_turns):
        sys.exit(cli.main())

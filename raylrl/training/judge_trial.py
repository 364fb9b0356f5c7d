"""Trial calls to judges and other frozen models, so that one that can never work is found before any training."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from raylrl.data.items import Item
from raylrl.errors import CallFailed, CannotPlayBack, RunError
from raylrl.records import Reply
from raylrl.rollout.rollouts import Rollouts
from raylrl.tasks.job import Job

ROWS_TRIED = 16
FAILURES_ALLOWED = 3  # A judge that works still fails on some rows.
STOCK_REPLIES = ("Could you tell me more about that?", "I see. What would you like to do next?")


async def try_remote_models(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> None:
    """A model that can never answer is found before any GPU is taken."""
    for name in job.frozen_models():
        if job.settings.models[job.settings.target_of(name)].url:
            with suppress(CallFailed):  # A task's code may need more than a stock reply has, such as its tokens.
                await (try_judge(job, rollouts, items) if name == "judge" else try_model(name, rollouts))


async def try_judge(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> str:
    """Goes through the task's rollout, so that its own prompt is sent and its own parser reads the verdict."""
    faults: list[str] = []
    async for item in _prepared(job, rollouts, items[:ROWS_TRIED]):
        try:
            replies = await _judged(job, rollouts, item)
        except CannotPlayBack:
            break
        if failure := next((it.judge_failure for it in replies if it.judge_failure), None):
            faults.append(f"The judge gave no verdict on a trial reply to row {item.id}: {failure.rstrip('.')}.")
            if len(faults) == FAILURES_ALLOWED:
                break
        elif replies:
            return f"its verdict on a trial reply to row {item.id} was parsed"
    if faults:
        raise RunError(faults[0])
    return f"{await try_model('judge', rollouts)}, but no trial reply made the task ask for a verdict"


async def _prepared(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> AsyncIterator[Item]:
    """Raw logs are prepared one at a time, as far as the trial needs them."""
    failed = 0
    for item in items:
        task = job.of(item.source).task
        rows, counts = await rollouts.prepare(item) if task.is_raw(item.row) else ([item.row], Counter[str]())
        failed = failed + 1 if counts["failed"] else 0
        if failed == min(FAILURES_ALLOWED, len(items)):
            causes = "; ".join(it for it in counts if it.startswith("failed ")) or "its answers were of no use"
            raise RunError(f"The judge could not prepare {failed} raw rows in turn, up to {item.id}: {causes}.")
        for row in rows:
            yield Item(item.id, task.validate(row) if task.is_raw(item.row) else row, item.source)


async def _judged(job: Job, rollouts: Rollouts, item: Item) -> list[Reply]:
    """The stock replies for which the task asked for a verdict."""
    for size in (1, 2):  # A pairwise judge needs two.
        given = {name: [Reply(name, it, "stop") for it in _texts(job, item, name)[:size]] for name in job.task.policies}
        replies = (reply for each in (await rollouts.score(item, given)).values() for reply in each)
        if judged := [it for it in replies if it.verdict is not None or it.judge_failure]:
            return judged
    return []


async def try_model(name: str, rollouts: Rollouts) -> str:
    if failure := await rollouts.ping_model(name):
        raise RunError(f"{name} does not answer: {failure.rstrip('.')}.")
    return "it answers"


def _texts(job: Job, item: Item, name: str) -> list[str]:
    shown = [
        conversation[-1]["content"] for conversation in job.of(item.source).task.demonstrations(item.row).get(name, [])
    ]
    return [*shown[:1], *STOCK_REPLIES]

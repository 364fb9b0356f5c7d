"""Makes trial calls to judges and other frozen models, so that one that can never work is found before any training.

No policy is loaded yet. Instead, stock replies are *played back* to the task: its rollout runs as usual, but is handed
those replies where it would sample. So the task's own prompt goes to the judge, and its own parser reads the verdict.

A *job* is a task with its settings, and an `Item` is a data row with its id. `job.for_source(item.source)` is the job
with the task that the row's data set uses. `Rollouts` runs the task's code in worker processes.
"""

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
    """Raises if a model behind a URL can never answer. Call this before any GPU is taken."""
    for name in job.roles.frozen_models:
        # An entry under `models` may be an alias of another entry, which then serves its calls.
        serving_model = job.settings.models[job.settings.resolve_alias(name)]
        if not serving_model.url:
            continue
        # `CallFailed` means that the task's code raised an error or timed out in its worker. That may be because a
        # stock reply lacks something, such as tokens, so the model is not blamed.
        with suppress(CallFailed):
            await try_frozen_model(job, name, rollouts, items)


async def try_frozen_model(job: Job, name: str, rollouts: Rollouts, items: Sequence[Item]) -> str:
    """Tries the frozen model `name`, and raises if it does not work. Returns a finding, such as "it answers"."""
    if name == "judge":
        return await _try_judge(job, rollouts, items)
    return await _ping(name, rollouts)


async def _ping(name: str, rollouts: Rollouts) -> str:
    failure = await rollouts.ping_model(name)
    if failure:
        raise RunError(f"{name} does not answer: {failure.rstrip('.')}.")
    return "it answers"


async def _try_judge(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> str:
    """Goes through the first rows until the judge gives one usable verdict, or has failed too often."""
    faults: list[str] = []
    async for item in _prepared_rows(job, rollouts, items[:ROWS_TRIED]):
        try:
            judged_replies = await _judged_stock_replies(job, rollouts, item)
        except CannotPlayBack:  # This task must really sample, as an agent with tools does.
            break
        failures = [reply.judge_failure for reply in judged_replies if reply.judge_failure]
        if failures:
            faults.append(f"The judge gave no verdict on a trial reply to row {item.id}: {failures[0].rstrip('.')}.")
            if len(faults) == FAILURES_ALLOWED:
                break
        elif judged_replies:
            return f"its verdict on a trial reply to row {item.id} was parsed"
    if faults:
        raise RunError(faults[0])
    ping_result = await _ping("judge", rollouts)
    return f"{ping_result}, but no trial reply made the task ask for a verdict"


async def _prepared_rows(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> AsyncIterator[Item]:
    """Yields `items` as rows that the task can roll out.

    A *raw* row is one that the judge must first turn into such rows, as with the log of a whole dialogue. Raw rows are
    prepared one at a time, and only as far as the trial reads.
    """
    consecutive_failures = 0
    for item in items:
        task = job.for_source(item.source).task
        if not task.is_raw(item.row):
            consecutive_failures = 0
            yield Item(item.id, item.row, item.source)
            continue
        # `counts` is a `Counter`, in which a task counts each failure as "failed" and as "failed because ...".
        rows, counts = await rollouts.prepare(item)
        consecutive_failures = consecutive_failures + 1 if counts["failed"] else 0
        if consecutive_failures == min(FAILURES_ALLOWED, len(items)):
            named_causes = [counter for counter in counts if counter.startswith("failed ")]
            causes = "; ".join(named_causes) or "its answers were of no use"
            raise RunError(
                f"The judge could not prepare {consecutive_failures} raw rows in turn, up to {item.id}: {causes}."
            )
        for row in rows:
            yield Item(item.id, task.validate(row), item.source)


async def _judged_stock_replies(job: Job, rollouts: Rollouts, item: Item) -> list[Reply]:
    """Plays stock replies back on one row. Returns those for which the task asked the judge for a verdict."""
    for group_size in (1, 2):  # A pairwise judge is asked nothing until there are two replies.
        played_replies = {}
        for name in job.task.policies:
            texts = _trial_texts(job, item, name)[:group_size]
            played_replies[name] = [Reply(name, text, finish_reason="stop") for text in texts]
        scored_replies = await rollouts.score(item, played_replies)

        judged_replies = []
        for replies in scored_replies.values():
            for reply in replies:
                if reply.verdict is not None or reply.judge_failure:
                    judged_replies.append(reply)
        if judged_replies:
            return judged_replies
    return []


def _trial_texts(job: Job, item: Item, name: str) -> list[str]:
    """Returns replies that the policy `name` might give. The row's own demonstration comes first, if it has one."""
    conversations = job.for_source(item.source).task.demonstrations(item.row).get(name, [])
    if not conversations:
        return list(STOCK_REPLIES)
    last_message = conversations[0][-1]  # A demonstration is a conversation that ends with the reply to imitate.
    demonstrated_reply = last_message["content"]
    return [demonstrated_reply, *STOCK_REPLIES]

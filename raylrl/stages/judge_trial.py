"""One real call to each judge, before any training."""

from collections.abc import Sequence
from itertools import islice

from raylrl.data.items import Item
from raylrl.errors import CannotPlayBack, RunError
from raylrl.job import Job
from raylrl.records import Reply
from raylrl.rollout.rollouts import Rollouts

ROWS_TRIED = 16
STOCK_REPLIES = ("Could you tell me more about that?", "I see. What would you like to do next?")


async def try_judge(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> str:
    """Through the task's own rollout, so that its own prompt is sent and its own parser reads the verdict."""
    rows = list(islice((item for item in items if not job.task.is_raw(item.row)), ROWS_TRIED))
    for item, size in ((item, size) for item in rows for size in (1, 2)):  # A pairwise judge needs two.
        given = {name: [Reply(name, it, "stop") for it in _texts(job, item, name)[:size]] for name in job.task.policies}
        try:
            replies = [reply for each in (await rollouts.score(item, given)).values() for reply in each]
        except CannotPlayBack:
            break
        if failure := next((it.judge_failure for it in replies if it.judge_failure), None):
            raise RunError(f"The judge gave no verdict on a trial reply to row {item.id}: {failure.rstrip('.')}.")
        if any(reply.verdict is not None for reply in replies):
            return f"its verdict on a trial reply to row {item.id} was parsed"
    return f"{await try_model('judge', rollouts)}, but no trial reply made the task ask for a verdict"


async def try_model(name: str, rollouts: Rollouts) -> str:
    if failure := await rollouts.greet(name):
        raise RunError(f"{name} does not answer: {failure.rstrip('.')}.")
    return "it answers"


def _texts(job: Job, item: Item, name: str) -> list[str]:
    shown = [conversation[-1]["content"] for conversation in job.task.demonstrations(item.row).get(name, [])]
    return [*shown[:1], *STOCK_REPLIES]

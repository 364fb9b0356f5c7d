"""Tries the reward on a gold answer and on an empty reply, before any weights load."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from raylrl.config.data import name_of_source
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.data.order import Mixture
from raylrl.errors import CallFailed, CannotPlayBack, ReplicaFailure, TaskError, UsageError
from raylrl.records import Reply
from raylrl.rollout.rollouts import Rollouts
from raylrl.tasks.job import Job
from raylrl.training.judge_trial import STOCK_REPLIES

ROWS_TRIED = 3  # A fault of one row alone is no reason to stop: a run sets such a row aside.


async def try_rewards(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> None:
    for source, part in items.parts.items() if isinstance(items, Mixture) else [("", items)]:
        with suppress(CannotPlayBack):
            await _try_source(job.of(source), rollouts, list(islice(part, ROWS_TRIED)))


async def _try_source(job: Job, rollouts: Rollouts, items: list[Item]) -> None:
    crashes, ties = list[TaskError](), list[str]()
    for item in items:
        gold = job.task.gold_answer(item.row)
        try:
            first, empty = await _rewards(job, rollouts, item, gold or STOCK_REPLIES[0])
            if gold and first is not None and first == empty:  # Rewards for mathematics often read only such a box.
                first, empty = await _rewards(job, rollouts, item, f"\\boxed{{{gold}}}")
        except TaskError as error:
            crashes.append(error)
        except (CallFailed, ReplicaFailure):  # The run's own retries will tell whether that is this row's fault.
            return
        else:
            if gold is None or first is None or first != empty:
                return
            ties.append(f"In row {item.id}, {gold!r:.60} and an empty reply both get {first:g}.")
    if not ties:
        raise UsageError(f"The reward fails when it is tried on an answer and on an empty reply. {crashes[0]}")
    of_source = f" of {name}" if (name := name_of_source(items[0].source)) else ""
    say(f"The reward{of_source} does not tell a gold answer from none. {ties[0]} Ignore this if it needs a format.")


async def _rewards(job: Job, rollouts: Rollouts, item: Item, answer: str) -> tuple[float | None, float | None]:
    """Of `answer`, and of an empty reply in its group."""
    texts = [answer, *[""] * max(job.settings.batch.group_size - 1, 1)]
    given = {name: [_played_reply(job, name, it) for it in texts] for name in job.task.policies}
    first, empty, *_ = (await rollouts.try_reward(item, given))[job.task.policies[0]]
    return first.reward, empty.reward


def _played_reply(job: Job, name: str, text: str) -> Reply:
    """It has all that a sampled one has, as a task may count its tokens."""
    ids, sampling = job.chat(name).encode_reply(text), job.settings.models[name].sampling
    return Reply(
        name,
        text,
        "stop",
        token_ids=ids,
        logprobs=[0.0] * len(ids),
        versions=[0],
        version_starts=[0],
        sampling=sampling,
    )

"""Tries the reward on a row's right answer and on an empty reply, before any weights load.

A reward that crashes on every row that is tried stops the run. A reward that gives both replies the same score
gets a warning. The replies are *played back*: the task's rollout runs as usual, but gets them where it would sample.

A *job* is a task with its settings, and an `Item` is a data row with its id. A *source* is one data set, and a
*mixture* is several sources that are trained on together. `job.for_source(source)` is the job with that source's
rewards.
"""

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

ROWS_TRIED = 3  # One faulty row is no reason to stop, as a run skips a row that keeps failing.


async def try_rewards(job: Job, rollouts: Rollouts, items: Sequence[Item]) -> None:
    """Tries the reward on the first rows of each source, as each source of a mixture may have its own reward."""
    items_by_source = items.items_by_source if isinstance(items, Mixture) else {"": items}
    for source, source_items in items_by_source.items():
        first_items = list(islice(source_items, ROWS_TRIED))
        with suppress(CannotPlayBack):  # Some tasks must really sample, as an agent with tools does.
            await _try_source(job.for_source(source), rollouts, first_items)


async def _try_source(job: Job, rollouts: Rollouts, items: list[Item]) -> None:
    """Tries rows until one shows that the reward works. Otherwise raises if all crashed, and warns if any tied."""
    crashes: list[TaskError] = []
    tie_messages: list[str] = []
    for item in items:
        gold = job.task.gold_answer(item.row)  # Without one, a fixed sentence of small talk is tried.
        try:
            answer_reward, empty_reward = await _score_answer_and_empty_reply(
                job, rollouts, item, gold or STOCK_REPLIES[0]
            )
            if gold and _is_tie(answer_reward, empty_reward):
                # Rewards for mathematics often read only an answer in a box.
                answer_reward, empty_reward = await _score_answer_and_empty_reply(
                    job, rollouts, item, f"\\boxed{{{gold}}}"
                )
        except TaskError as error:
            crashes.append(error)
            continue
        except (CallFailed, ReplicaFailure):
            # A call to a model or a sandbox failed. The run's own retries will tell whether this row is to blame.
            return
        # Without a right answer to try, all that can be shown is that the reward does not crash.
        if gold is None or not _is_tie(answer_reward, empty_reward):
            return
        tie_messages.append(f"In row {item.id}, {gold!r:.60} and an empty reply both get {answer_reward:g}.")

    if not tie_messages:
        raise UsageError(f"The reward fails when it is tried on an answer and on an empty reply. {crashes[0]}")
    source_name = name_of_source(items[0].source)
    reward_name = f"The reward of {source_name}" if source_name else "The reward"
    say(f"{reward_name} does not tell a gold answer from none. {tie_messages[0]} Ignore this if it needs a format.")


def _is_tie(answer_reward: float | None, empty_reward: float | None) -> bool:
    return answer_reward is not None and answer_reward == empty_reward


async def _score_answer_and_empty_reply(
    job: Job, rollouts: Rollouts, item: Item, answer: str
) -> tuple[float | None, float | None]:
    """Returns the rewards of `answer` and of an empty reply, in a full group whose other replies are all empty."""
    empty_count = max(job.settings.batch.group_size - 1, 1)
    texts = [answer] + [""] * empty_count
    played_replies = {}
    for name in job.task.policies:
        played_replies[name] = [_played_reply(job, name, text) for text in texts]
    scored_replies = await rollouts.try_reward(item, played_replies)
    first_policy = job.task.policies[0]
    answer_reply = scored_replies[first_policy][0]
    empty_reply = scored_replies[first_policy][1]
    return answer_reply.reward, empty_reply.reward


def _played_reply(job: Job, name: str, text: str) -> Reply:
    """Returns `text` as a reply of the policy `name`. It has tokens like a sampled one, as a task may count them."""
    token_ids = job.chat(name).encode_reply(text)
    return Reply(
        name,
        text,
        finish_reason="stop",
        token_ids=token_ids,
        logprobs=[0.0] * len(token_ids),
        # As if version 0 of the weights, from before any RL step, had sampled every token from index 0 on.
        versions=[0],
        version_starts=[0],
        sampling_settings=job.settings.models[name].sampling,
    )

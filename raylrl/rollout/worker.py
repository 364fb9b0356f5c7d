"""Runs a task's code, many rows at a time, and checks what it returns."""

import asyncio
import gc
import math
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raylrl.cluster.jobs import enter, leave_uploaded_folder, uploaded_folder
from raylrl.data.checks import to_json
from raylrl.data.items import Item
from raylrl.errors import (
    CannotPlayBack,
    ContextOverflow,
    ModelFailure,
    PromptTooLong,
    RunError,
    SandboxFailure,
    TaskError,
    UsageError,
    errors_in,
    ours_in,
)
from raylrl.records import Episode, Reply, Row
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.episode import NO_STEP, gather_from_earlier_turns
from raylrl.rollout.failures import rank_failures
from raylrl.rollout.playback import PlaybackContext, TrialContext
from raylrl.rollout.pool_client import PoolClient, Roster, WorkerReport
from raylrl.rollout.teacher import with_teacher
from raylrl.tasks.job import Job
from raylrl.tasks.loading import TaskSpec
from raylrl.tasks.user_code import users_traceback

COSTS_ONE_ROW = (ModelFailure, SandboxFailure)  # If the task lets one of these escape, the run goes on.
MAX_ROW_CHARS = 500
LARGEST = 1e30  # Rewards are clamped to this. Some use sys.float_info.max for "best", which would overflow any sum.
# A process that holds many episodes would otherwise scan their token lists for garbage after every 700 new objects.
OBJECTS_PER_COLLECTION = 50_000
Given = dict[str, list[Reply]]  # By model.


class RolloutWorker:
    def __init__(self, spec: TaskSpec, pools: PoolClient | None = None) -> None:
        self._folder = uploaded_folder()  # A task's own code may name files relative to it.
        enter(self._folder)
        self.job = Job(spec.build(), spec)
        self._task, self._settings = self.job.task, self.job.settings
        self.pools = pools or PoolClient(self._settings)

    async def start(self) -> None:
        """Each reply in progress may have an agent that blocks a thread. Python's default is 32 at most."""
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        threads = self._settings.rollout.concurrency * self._settings.batch.group_size + 32
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))

    def progress(self) -> float:
        return self.pools.progress()

    async def heartbeat(self, version: int, roster: Roster | None, with_busy_spans: bool) -> WorkerReport:
        return self.pools.heartbeat(version, roster, with_busy_spans)

    async def adopt_chats(self, pickled: bytes) -> None:
        leave_uploaded_folder()
        self.job.adopt_chats(await asyncio.to_thread(pickle.loads, pickled))

    async def rollout(self, item: Item, episode_id: str, steps: int | None = None, step: int = NO_STEP) -> Episode:
        episode = await self._sampled("rollout", item, episode_id, steps, step)
        for reply in (it for it in episode.replies if it.model in self._task.policies):
            if not (reply.token_ids and reply.sampling):
                raise RunError(f"On row {item.id}, the task returned a reply that no policy sampled, to be trained on.")
            for turn in (it for it in reply.turns if not it.prompt_ids):  # Reply.under() replaced its prompt.
                chat, turn.prompt = self.job.chat(turn.model), self.job.of(item.source).prompt(turn.prompt)
                turn.prompt_ids = chat.encode_prompt(turn.prompt)
                if len(turn.prompt_ids + turn.token_ids) > chat.max_length:
                    reply.dropped = "too long under its new prompt"
        return episode

    async def evaluate(self, item: Item, episode_id: str, steps: int | None = None) -> Episode:
        return await self._sampled("evaluate", item, episode_id, steps, NO_STEP)

    async def _sampled(self, hook: str, item: Item, episode_id: str, steps: int | None, step: int) -> Episode:
        """After an uncaught `ContextOverflow`, runs the row again. A full context then ends its trajectory."""
        truncates_on_overflow = False
        while True:
            ctx = self._context(item, episode_id, is_eval=hook == "evaluate")
            ctx.steps, ctx.truncates_on_overflow = steps or ctx.steps, truncates_on_overflow
            ctx.rl_step = step
            try:
                episode = await self._episode(hook, item, ctx)
            except ContextOverflow:
                truncates_on_overflow = True
            else:
                return await with_teacher(episode, ctx) if self._settings.distill.coef else episode

    async def score(self, item: Item, given: Given, episode_id: str = "", is_eval: bool = False) -> Given:
        """Runs the task with the `given` replies in place of sampled ones, and returns them scored."""
        ctx = PlaybackContext(self.job.of(item.source), self.pools, episode_id or item.id, given, is_eval=is_eval)
        return await self._played(item, given, ctx)

    async def try_reward(self, item: Item, given: Given) -> Given:
        """Like `score`, with no call to any other model."""
        ctx = TrialContext(self.job.of(item.source), self.pools, "trial", given)
        ctx.steps = ctx.steps or 1
        return await self._played(item, given, ctx)

    async def _played(self, item: Item, given: Given, ctx: PlaybackContext) -> Given:
        returned = (await self._episode("evaluate" if ctx.is_eval else "rollout", item, ctx)).replies
        # The task may now end a trajectory at an earlier turn than the last that is given.
        by_first_turn = {it.turns[0]: it for it in returned}
        scored = {name: [by_first_turn.get(it.turns[0], it) for it in replies] for name, replies in given.items()}
        for reply in (it for replies in scored.values() for it in replies if it not in returned):
            reply.reward = None
        return scored

    async def prepare(self, item: Item) -> tuple[list[Row], Counter[str]]:
        ctx = self._context(item, f"prepare/{item.id}")
        try:
            return list(await self._run("prepare", item, ctx)), ctx.counts
        except COSTS_ONE_ROW:
            return [], Counter(failed=1)

    async def preferences(self, item: Item, episode_id: str) -> list[tuple[str, str]]:
        try:
            pairs = list(await self._run("preferences", item, self._context(item, episode_id)))
        except COSTS_ONE_ROW:
            return []
        if not all(isinstance(it, list | tuple) and list(map(type, it)) == [str, str] for it in pairs):
            raise RunError(f"On row {item.id}, preferences returned {pairs!r:.80}; expected (chosen, rejected) texts.")
        return pairs

    async def ping_model(self, name: str) -> str | None:
        try:
            ctx = EpisodeContext(self.job, self.pools, "check")
            await ctx.model(name).sample("Hello.", max_tokens=16, min_tokens=0)
        except ModelFailure as error:
            return str(error)
        return None

    def _context(self, item: Item, episode_id: str, *, is_eval: bool = False) -> EpisodeContext:
        return EpisodeContext(self.job.of(item.source), self.pools, episode_id, is_eval=is_eval)

    async def _episode(self, hook: str, item: Item, ctx: EpisodeContext) -> Episode:
        failure = None
        try:
            replies = _checked_replies(await self._run(hook, item, ctx), item)
        except ContextOverflow as error:
            if not ctx.truncates_on_overflow:
                raise
            replies, failure = _unscored(ctx, error), str(error)
        except PromptTooLong as error:
            if not self._settings.data.skips_long_rows:
                raise UsageError(f"Row {item.id}: {error}. Fix it, or set data.on_bad_row=skip.") from None
            replies = []
            ctx.count("rows/skipped")
        except (ModelFailure, SandboxFailure) as error:
            replies, failure = _unscored(ctx, error), str(error)
        ctx.counts.update(f"endings/{it.ending}" for it in replies if it.ending)
        for reply in (it for it in replies if it.judge_failure):
            reply.reward = (reply.reward or 0.0) if self._settings.on_judge_failure == "zero" else None
        for reply in (it for it in replies if it.ending == "context"):
            reply.failure = "context"
        ctx.counts.update(f"replies/failed/{it.failure}" for it in replies if it.failure)
        episode = Episode(ctx.episode_id, item.id, item.row, replies, ctx.counts, ctx.answers, failure, dict(ctx.usage))
        episode.source = item.source
        episode.identity = item.identity
        episode.cached_tokens, episode.prefill_tokens = ctx.cached_tokens, ctx.prefill_tokens
        rank_failures([episode])
        return episode

    async def _run(self, hook: str, item: Item, ctx: EpisodeContext) -> Any:
        """`hook` names a method of the task."""
        enter(self._folder)
        try:
            return await getattr(ctx.job.task, hook)(item.row, ctx)
        except (Exception, SystemExit) as error:
            raise _as_reported(error, hook, item) from None
        finally:
            ctx.threads.end()


def _as_reported(error: BaseException, hook: str, item: Item) -> Exception:
    """For what has escaped from a task's `hook`: our own error, out of any group around it, or else a `TaskError`."""
    ours = ours_in(error) or _refused_playback(error)
    if isinstance(ours, UsageError) and not isinstance(ours, COSTS_ONE_ROW):
        kind = CannotPlayBack if isinstance(ours, CannotPlayBack) else UsageError
        return kind(f"Row {item.id}: {str(ours).rstrip('.')}.")
    if ours is not None:
        return ours
    parts = errors_in(error)
    if all(repr(part) == repr(parts[0]) for part in parts):
        error = parts[0]  # Each reply of a group often meets the same bug.
    row = to_json(item.row)
    if len(row) > MAX_ROW_CHARS:
        row = f"{row[:MAX_ROW_CHARS]}..."
    return TaskError(f"The task's {hook} failed on row {item.id}:\n{users_traceback(error)}\nThe row: {row}")


def _refused_playback(error: BaseException) -> CannotPlayBack | None:
    """Agent frameworks wrap the errors that they meet in their own. A trial's refusal is still no bug of theirs."""
    met = errors_in(error)
    for part in met:  # The list grows. An error that was taken out of its group has that group as its context.
        if isinstance(part, CannotPlayBack):
            return part
        if part.__context__ is not None:
            met += [earlier for earlier in errors_in(part.__context__) if earlier not in met]
    return None


def _unscored(ctx: EpisodeContext, error: Exception) -> list[Reply]:
    """The policies' replies in a rollout that `error` has cut short."""
    ctx.count("episodes/failed")
    for reply in ctx.policy_replies:
        reply.reward, reply.judge_failure = None, str(error)
        if isinstance(error, SandboxFailure):  # Not a judge's, so `on_judge_failure` cannot make it a zero.
            reply.judge_failure, reply.dropped = None, None if reply.failure else str(error)
    return ctx.policy_replies


def _checked_replies(returned: Any, item: Item) -> list[Reply]:
    if not isinstance(returned, list | tuple) or not all(isinstance(it, Reply) for it in returned):
        raise RunError(f"On row {item.id}, the task returned {returned!r:.80}; expected a list of replies.")
    replies = list(dict.fromkeys(returned))
    if set(replies) & {turn for reply in replies for turn in reply.earlier}:
        raise RunError(f"On row {item.id}, the task returned a trajectory and one of its turns. Return only the last.")
    for reply in replies:
        gather_from_earlier_turns(reply, item.id)
        try:
            reply.reward, reply.credit = (None if it is None else _bounded(it) for it in (reply.reward, reply.credit))
            metrics = {name: _bounded(value) for name, value in reply.metrics.items()}
        except (TypeError, ValueError) as error:
            raise RunError(f"On row {item.id}, a reward, credit or metric is not a number: {error}.") from None
        reply.metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if not all(math.isfinite(it or 0.0) for it in (reply.reward, reply.credit)):
            reply.reward, reply.credit, reply.dropped = None, None, "its reward is not finite"
    return replies


def _bounded(value: Any) -> float:
    number = float(value)
    return min(max(number, -LARGEST), LARGEST) if math.isfinite(number) else number

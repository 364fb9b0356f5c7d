"""`raylrl score`: the task's own rollout, with given replies played back in place of sampling."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.rescore import Score, changes, recorded_episodes
from raylrl.config.models import START
from raylrl.config.settings import TEACHER
from raylrl.console import print_results, say
from raylrl.data.checks import RowCounts, checked, well_formed
from raylrl.data.items import Item
from raylrl.data.readers import read_records
from raylrl.errors import UsageError, did_you_mean
from raylrl.messages import describe
from raylrl.models.chat import Chat
from raylrl.records import Reply, Row
from raylrl.report.progress import Progress
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.rollouts import Rollouts
from raylrl.rollout.worker import Given, RolloutWorker
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import json_line, stored_settings
from raylrl.store.saved_run import SavedRun, run_and_step
from raylrl.tasks.job import Job
from raylrl.training.sources import read_options

T = TypeVar("T")


def main(job: Job) -> None:
    if not (source := job.settings.replies):
        form = 'Each line is a row plus "replies": {"policy": ["text", ...]}'
        raise UsageError(f"Set replies=FILE, or replies=RUN_DIR. {form}.")
    place, step = run_and_step(source)
    if stored_settings(place):
        _score_run(job, SavedRun(place), step)
    else:
        _score_file(job, source)


def _score_run(job: Job, run: SavedRun, step: str | None) -> None:
    episodes = recorded_episodes(job, run, step)
    results = _scored(job, [it.given for it in episodes], lambda score: (it.scored(score) for it in episodes))
    if not (pairs := [pair for it in results for pair in it]):
        raise UsageError("The run's replies cannot be played back: the task now asks for others, or serves an agent.")
    if left_out := sum(not it for it in results):
        say(f"{left_out} episodes are left out, as the task now asks for turns that they lack.")
    print_results(changes(pairs))


def _score_file(job: Job, source: str) -> None:
    options, counts = read_options(job), RowCounts()
    lines = map(well_formed, read_records(source, options))
    records = [checked(it, lambda line: _parsed(job, options.columns.applied(line))) for it in lines]
    good = [(Item(it.short_place, it.value["row"]), it.value["given"]) for it in counts.good(records)]
    counts.conclude(source, skips=job.settings.data.on_bad_row == "skip")
    results = _scored(job, [it for _, it in good], lambda score: (score(*it, "", False) for it in good))
    failures = [it.judge_failure for given in results for each in given.values() for it in each if it.judge_failure]
    if failures:
        say(f"The judge failed on {len(failures)} replies. The first cause: {failures[0]}.")
    scored = iter(results)
    # A skipped row keeps its line, so that output and input still pair up.
    print_results(
        json_line({"rewards": {}, "skipped": it.fault} if it.fault else _line(next(scored))) for it in records
    )


def _scored(job: Job, lines: list[Given], work: Callable[[Score], Iterable[Awaitable[T]]]) -> list[T]:
    """Where the rewards need no model and no sandbox, no Ray starts."""

    async def in_workers() -> list[T]:
        with Progress() as progress:
            async with Rollouts(job) as rollouts:
                return await progress.each("Scoring", work(rollouts.score))

    async def here(pools: PoolClient) -> list[T]:
        worker, slots = RolloutWorker(job.spec, pools), asyncio.Semaphore(job.settings.rollout.concurrency)

        async def limited(item: Awaitable[T]) -> T:
            async with slots:
                return await item

        return await gather_or_cancel(map(limited, work(worker.score)))

    _add_tokens(job, lines)
    # A model for which a line has no replies samples its own, if the task calls it. Only evaluations call NAME@start.
    played = [name for name in job.settings.models if all(name in it for it in lines)]
    used = [it for it in job.used_models() if it not in (*played, TEACHER) and job.settings.has_model(it)]
    if not (used or job.uses_sandbox):
        return run_with_pools(job, [], here)
    from raylrl.training.preflight import check_models  # These two import torch, which takes seconds.
    from raylrl.training.reward_model import say_if_untrained

    check_models(job, [name for name in job.frozen_models() if name in job.scorers])
    say_if_untrained(job)
    job = fit_to_gpus(job, [name for name in used if not name.endswith(START)])
    return run_on_cluster(in_workers, job.settings, [])


def _parsed(job: Job, line: Row) -> Row:
    replies = line["replies"]
    if not isinstance(replies, dict):
        raise ValueError(f'replies is {describe(replies)}; expected {{"{job.task.policies[0]}": ["text", ...]}}')
    for name, texts in replies.items():
        if name not in job.settings.models:
            raise ValueError(f'replies names the model "{name}". {did_you_mean(name, job.settings.models)}')
        if not isinstance(texts, list) or not texts:
            raise ValueError(f"replies.{name} is {describe(texts)}; expected a list of at least one reply")
    if not replies.keys() & set(job.task.policies):
        raise ValueError(f"replies has none from {' or '.join(job.task.policies)}")
    row = job.task.validate({key: value for key, value in line.items() if key != "replies"})
    return {"row": row, "given": {name: [_reply(name, it) for it in texts] for name, texts in replies.items()}}


def _reply(model: str, given: Any) -> Reply:
    fields = given if isinstance(given, dict) else {"text": given}
    text, finish_reason = fields.get("text"), fields.get("finish_reason") or "stop"
    if not isinstance(text, str) or finish_reason not in ("stop", "length"):
        raise ValueError(f'a reply is {describe(given)}; expected text, and a finish_reason of "stop" or "length"')
    return Reply(model, text, finish_reason)


def _add_tokens(job: Job, lines: list[Given]) -> None:
    """A reward may count tokens, so replies get the ids that their text would have."""
    for name in (it for it in job.task.policies if job.settings.models[it].is_hosted):
        try:
            chat = Chat(name, job.settings.models[name], is_generic=True)
        except UsageError as error:
            say(f"The replies of {name} carry no token ids: {error}")
            continue
        for reply in (it for given in lines for last in given.get(name, []) for it in last.turns):
            reply.token_ids = chat.encode_reply(reply.text, finished=not reply.truncated)
        for turn in (it for given in lines for last in given.get(name, []) if last.earlier for it in last.turns):
            turn.prompt_ids = chat.encode_prompt(turn.prompt)  # By these, a trajectory's tools' results count too.


def _line(given: Given) -> dict[str, Any]:
    fields = {"rewards": "reward", "parts": "metrics", "verdicts": "verdict", "judge_failures": "judge_failure"}
    return {
        key: {name: [getattr(reply, field) for reply in replies] for name, replies in given.items()}
        for key, field in fields.items()
    }

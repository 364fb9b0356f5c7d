"""`raylrl score`: the task's own rollout, with given replies played back in place of sampling."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from raylrl.cluster.connection import run_on_cluster
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.given_tokens import GivenTokens
from raylrl.commands.rescore import Score, changes, paired, recorded_episodes
from raylrl.config.data import TRAIN, name_of_source
from raylrl.config.models import START
from raylrl.config.settings import TEACHER
from raylrl.console import print_results, say
from raylrl.data.checks import RowCounts, checked, well_formed
from raylrl.data.items import Item
from raylrl.data.readers import read_records
from raylrl.errors import UsageError, did_you_mean
from raylrl.records import Reply, Row
from raylrl.report.progress import Progress
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.rollouts import Rollouts
from raylrl.rollout.worker import RepliesByModel, RolloutWorker
from raylrl.rows.sources import read_options
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import stored_settings
from raylrl.store.json_lines import json_line
from raylrl.store.saved_run import SavedRun, run_and_step
from raylrl.tasks.job import Job
from raylrl.values import describe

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
    episodes, tokens = recorded_episodes(job, run, step), GivenTokens(job)
    for episode in episodes:
        for line, reply in paired(episode.lines, episode.given):
            tokens.add_to(reply, line)
    results = _scored(job, [it.given for it in episodes], lambda score: (it.scored(score) for it in episodes))
    if not (pairs := [pair for it in results for pair in it]):
        raise UsageError("The run's replies cannot be played back: the task now asks for others, or serves an agent.")
    if left_out := sum(not it for it in results):
        say(f"{left_out} episodes are left out, as the task now asks for turns that they lack.")
    print_results(changes(pairs))


def _score_file(job: Job, source: str) -> None:
    counts = RowCounts()
    lines = map(well_formed, read_records(source, read_options(job)))
    records = [checked(record, partial(_parsed, job)) for record in lines]
    good = []
    for record in counts.good(records):
        good.append((Item(record.short_place, record.value["row"], record.value["source"]), record.value["given"]))
    counts.conclude(source, skips=job.settings.data.on_bad_row == "skip")
    tokens = GivenTokens(job)
    for _, given in good:
        for reply in chain.from_iterable(given.values()):
            tokens.add_to(reply)
    results = _scored(job, [it for _, it in good], lambda score: (score(*it, "", False) for it in good))
    failures = [it.judge_failure for given in results for each in given.values() for it in each if it.judge_failure]
    if failures:
        say(f"The judge failed on {len(failures)} replies. The first cause: {failures[0]}.")
    scored = iter(results)
    # A skipped row keeps its line, so that output and input still pair up.
    print_results(
        json_line({"rewards": {}, "skipped": it.fault} if it.fault else _line(next(scored))) for it in records
    )


def _scored(job: Job, lines: list[RepliesByModel], work: Callable[[Score], Iterable[Awaitable[T]]]) -> list[T]:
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

    # A model for which a line has no replies samples its own, if the task calls it. Only evaluations call NAME@start.
    played = [name for name in job.settings.models if all(name in it for it in lines)]
    used = [it for it in job.serving_roles().models if it not in (*played, TEACHER) and job.settings.has_model(it)]
    if not (used or job.roles.uses_sandbox):
        return run_with_pools(job, job.serving_roles([]), here)
    from raylrl.training.preflight import check_models  # These two import torch, which takes seconds.
    from raylrl.training.reward_model import say_if_untrained

    check_models(job, job.serving_roles([name for name in job.roles.frozen_models if name in job.roles.scorers]))
    say_if_untrained(job)
    job = fit_to_gpus(job, job.serving_roles([name for name in used if not name.endswith(START)]))
    return run_on_cluster(in_workers, job.settings, [])


def _parsed(job: Job, line: Row) -> Row:
    source = _source_of(job, line)
    job = job.of(source)
    line = read_options(job).columns.applied(line)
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
    given = {name: [_reply(name, text) for text in texts] for name, texts in replies.items()}
    return {"row": row, "source": source, "given": given}


def _source_of(job: Job, line: Row) -> str:
    """The key of the named source by whose settings the line is scored. Empty for the run's own."""
    sources = {key: source for key, source in job.settings.data.sources(TRAIN).items() if name_of_source(key)}
    for key in sources:
        if len(sources) == 1 or line.get("source") in (key, name_of_source(key)):
            return key
    if any(source.task or source.model_extra for source in sources.values()):
        names = ", ".join(map(name_of_source, sources))
        raise ValueError(f"the sources of data.train have settings of their own, so it needs a source, from: {names}")
    return ""


def _reply(model: str, given: Any) -> Reply:
    fields = given if isinstance(given, dict) else {"text": given}
    text, finish_reason = fields.get("text"), fields.get("finish_reason") or "stop"
    if not isinstance(text, str) or finish_reason not in ("stop", "length"):
        raise ValueError(f'a reply is {describe(given)}; expected text, and a finish_reason of "stop" or "length"')
    return Reply(model, text, finish_reason)


def _line(given: RepliesByModel) -> dict[str, Any]:
    fields = {"rewards": "reward", "parts": "metrics", "verdicts": "verdict", "judge_failures": "judge_failure"}
    return {
        key: {name: [getattr(reply, field) for reply in replies] for name, replies in given.items()}
        for key, field in fields.items()
    }

"""`raylrl score`: the task's own rollout, with given replies played back in place of sampling."""

from typing import Any

from raylrl.cluster.connection import run_on_cluster
from raylrl.config.models import START
from raylrl.console import print_results, say
from raylrl.data.checks import RowCounts, checked, well_formed
from raylrl.data.items import Item
from raylrl.data.readers import read_records
from raylrl.data.record import Record
from raylrl.errors import UsageError, did_you_mean
from raylrl.messages import describe
from raylrl.records import Reply, Row
from raylrl.report.progress import Progress
from raylrl.rollout.rollouts import Rollouts
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.folder import json_line
from raylrl.tasks.job import Job
from raylrl.training.dataset import read_options
from raylrl.training.preflight import check_models
from raylrl.training.reward_model import say_if_untrained

Given = dict[str, list[Reply]]


def main(job: Job) -> None:
    source = job.settings.replies
    if not source:
        raise UsageError('Set replies=FILE. Each line is a row plus "replies": {"policy": ["text", ...]}.')
    options, counts = read_options(job), RowCounts()
    lines = map(well_formed, read_records(source, options))
    records = [checked(it, lambda line: _parsed(job, options.columns.applied(line))) for it in lines]
    good = list(counts.good(records))
    counts.conclude(source, skips=job.settings.data.on_bad_row == "skip")
    _add_tokens(job, [record.value["given"] for record in good])
    check_models(job, [name for name in job.task.frozen_models() if name in job.task.scorers])
    say_if_untrained(job)
    # A model for which a line has no replies samples its own, if the task calls it. Only evaluations call NAME@start.
    played = [name for name in job.settings.models if all(name in record.value["given"] for record in good)]
    used = [name for name in (*job.task.policies, *job.task.frozen_models()) if name not in played]
    job = fit_to_gpus(job, [name for name in used if job.settings.has_model(name) and not name.endswith(START)])
    results = run_on_cluster(lambda: _score(job, good), job.settings, [])
    failures = [it.judge_failure for given in results for each in given.values() for it in each if it.judge_failure]
    if failures:
        say(f"The judge failed on {len(failures)} replies. The first cause: {failures[0]}.")
    scored = iter(results)
    # A skipped row keeps its line, so that output and input still pair up.
    print_results(
        json_line({"rewards": {}, "skipped": it.fault} if it.fault else _line(next(scored))) for it in records
    )


async def _score(job: Job, records: list[Record]) -> list[Given]:
    with Progress() as progress:
        async with Rollouts(job) as rollouts:
            work = (rollouts.score(Item(it.short_place, it.value["row"]), it.value["given"]) for it in records)
            return await progress.each("Scoring", work)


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
            chat = job.chat(name)
        except UsageError as error:
            say(f"The replies of {name} carry no token ids: {error}")
            continue
        for reply in (it for given in lines for it in given.get(name, [])):
            reply.token_ids = chat.encode_reply(reply.text, finished=not reply.truncated)


def _line(given: Given) -> dict[str, Any]:
    fields = {"rewards": "reward", "parts": "metrics", "verdicts": "verdict", "judge_failures": "judge_failure"}
    return {
        key: {name: [getattr(reply, field) for reply in replies] for name, replies in given.items()}
        for key, field in fields.items()
    }

"""`raylrl try`: a few rows through the task, with no learner. With `watch`, each saved edit scores them again."""

import asyncio
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.arguments import TryOptions, load_job
from raylrl.commands.rescore import given_by, shown
from raylrl.config.data import TRAIN
from raylrl.config.overrides import split_words
from raylrl.console import print_results, printable, say
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.records import Episode, Reply
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.worker import RolloutWorker
from raylrl.rows.sources import read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.json_lines import json_line
from raylrl.store.samples import sample_line
from raylrl.tasks.job import Job
from raylrl.training.preflight import check_models

POLL_S = 0.2


def main(job: Job, options: TryOptions) -> None:
    items = []
    for key in source_keys(job, TRAIN):
        rows = read_source(job, key, measure=None).items
        items += random.Random(job.settings.seed).sample(rows, min(options.rows, len(rows)))
    roles = job.serving_roles()
    check_models(job, roles)
    job = fit_to_gpus(job, roles)
    run_with_pools(job, roles, lambda pools: _try(job, items, pools, options))


async def _try(job: Job, raw: list[Item], pools: PoolClient, options: TryOptions) -> None:
    worker, stamps = RolloutWorker(job.spec, pools), _stamps(job)
    worker.job.adopt_chats(job.chats)
    items = [it for each in await gather_or_cancel(_prepared(job, worker, it) for it in raw) for it in each]
    episodes = await gather_or_cancel(worker.rollout(it, f"try-{n}") for n, it in enumerate(items))
    print_results(_shown(job, items, [it.replies for it in episodes]))
    replies = [it.replies for it in episodes]
    while options.watch:
        say(f"Watching {', '.join(it.name for it in stamps) or 'no file'}. Ctrl-C ends it.")
        while stamps == (now := {it: _stamp(it) for it in stamps}):
            await asyncio.sleep(POLL_S)
        stamps = now
        try:
            edited = load_job([*job.words, f"profile={job.settings.profile}"], lambda: 0, "try")
            stamps, worker = _stamps(edited), RolloutWorker(edited.spec, pools)
            worker.job.adopt_chats(job.chats)
            scored = await gather_or_cancel(_scored_again(worker, *it) for it in zip(items, episodes, strict=True))
        except RunError as error:  # The next edit may mend it.
            say(str(error))
        else:
            print_results(_shown(edited, items, scored, before=replies))
            replies = scored


async def _prepared(job: Job, worker: RolloutWorker, item: Item) -> list[Item]:
    if not (task := job.of(item.source).task).is_raw(item.row):
        return [item]
    return [Item(item.id, task.validate(it), item.source) for it in (await worker.prepare(item))[0][:1]]


async def _scored_again(worker: RolloutWorker, item: Item, episode: Episode) -> list[Reply]:
    if not episode.replies:
        return []
    given = given_by([json.loads(json_line(sample_line(0, episode, it))) for it in episode.replies])
    copies = {name: iter(it) for name, it in given.items()}
    for reply in episode.replies:
        for turn, copy in zip(reply.turns, next(copies[reply.model]).turns, strict=True):
            copy.prompt_ids = turn.prompt_ids
            copy.tokens = turn.tokens.copy()
            copy.sampling = turn.sampling
    scored = {name: iter(it) for name, it in (await worker.score(item, given, episode.id)).items()}
    return [next(scored[it.model]) for it in episode.replies]


def _stamps(job: Job) -> dict[Path, int | None]:
    """When each file that the rewards depend on was last saved."""
    files = [Path(it).expanduser() for it in [split_words(job.words).get("config")] if it]
    for own in job.of_sources:
        modules = [own.spec.code.module, *(it.module for it in own.spec.functions.values())]
        files += [*(file for it in modules for file in it.files), *map(Path, own.settings.prompts.values())]
    return {it: _stamp(it) for it in files}


def _stamp(file: Path) -> int | None:
    """None while an editor has moved it aside."""
    try:
        return file.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _shown(
    job: Job, items: Sequence[Item], groups: Sequence[list[Reply]], before: Sequence[list[Reply]] = ()
) -> Iterator[str]:
    for number, (item, replies) in enumerate(zip(items, groups, strict=True)):
        yield f"=== Row {item.id}"
        asked = None
        for place, reply in enumerate(replies):
            if asked != (asked := reply.turns[0].prompt):
                yield from (_block(it["role"], it["content"]) for it in asked if it["content"])
                if (gold := job.of(item.source).task.gold_answer(item.row)) is not None and not place:
                    yield _block("gold", gold)
            old = before[number][place].reward if before else reply.reward
            parts = ", ".join(f"{name} {shown(it)}" for name, it in reply.metrics.items())
            faults = ["cut off"] * reply.truncated + [
                it for it in (reply.judge_failure, reply.failure, reply.dropped) if it
            ]
            notes = [f"was {shown(old)}"] * (old != reply.reward) + [parts] * bool(parts) + faults
            yield printable(f"--- {reply.model}: reward {shown(reply.reward)}{''.join(f'; {it}' for it in notes)}")
            for turn in reply.prompt[len(asked) :]:
                calls = "".join(json.dumps(it["function"], ensure_ascii=False) for it in turn.get("tool_calls", []))
                yield _block(turn["role"], turn["content"] + calls)
            yield _block("assistant", reply.text)
            for name, value in (it for it in reply.info.items() if not isinstance(it[1], bytes)):
                yield _block("info", f"{name}: {value}")
            if reply.verdict:
                yield _block("verdict", reply.verdict)


def _block(label: str, text: str) -> str:
    """Further lines are indented, so that no text can pass for a line of ours."""
    return f"{label:>10}  " + f"\n{'':12}".join(map(printable, text.splitlines() or [""]))

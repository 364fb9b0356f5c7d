"""`raylrl try`: runs the task on a few rows, and prints each prompt, reply and reward. Nothing is trained.

With `watch=true` the command keeps running. Whenever the user saves their task, reward or config, it scores the same
replies again, so that they see what the edit changed.

A *source* is the rows that one `data.*` setting names, and it may have its own task. An *episode* is all the replies
that one row produced. A *raw* row is one that the task must first turn into training rows. An *item* is a row with its
id and its source. A *job* is a task with its checked settings. Its *roles* are the models that the command must start,
and `pools` is the client through which a task calls those models. A `RolloutWorker` runs the task on rows, here within
this process.
"""

import asyncio
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.arguments import TryOptions, load_job
from raylrl.commands.rescore import format_score, pair_samples_with_replies, replies_from_samples
from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.config.overrides import split_key_value_words
from raylrl.console import escape_control_characters, print_results, say
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.records import Episode, Reply
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.worker import RolloutWorker
from raylrl.rows.sources import read_source, source_keys
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.store.json_lines import json_line
from raylrl.store.samples import reply_fields
from raylrl.tasks.job import Job
from raylrl.training.preflight import check_models_can_load

POLL_S = 0.2
LABEL_WIDTH = 10
LABEL_GAP = "  "

SaveTimes = dict[Path, int | None]
"""When each file was last saved, in nanoseconds. The time is None while the file is missing."""


def main(job: Job, options: TryOptions) -> None:
    """Picks the rows, starts the task's models, and tries the task."""
    items = _pick_rows(job, rows_per_source=options.rows)
    roles = job.serving_roles()
    check_models_can_load(job, roles)
    job = fit_to_gpus(job, roles)  # This fills in the settings that size each model for the GPUs at hand.
    run_with_pools(job, roles, lambda pools: _try_rows(job, items, pools, options))


def _pick_rows(job: Job, rows_per_source: int) -> list[Item]:
    """Returns some rows of each source of `data.train`, drawn at random by the job's seed."""
    picked_items = []
    for source_key in source_keys(job, DATA_TRAIN_KEY):
        source_items = read_source(job, source_key, length_check=None).items
        count = min(rows_per_source, len(source_items))
        picked_items += random.Random(job.settings.seed).sample(source_items, count)
    return picked_items


async def _try_rows(job: Job, picked_items: list[Item], pools: PoolClient, options: TryOptions) -> None:
    """Samples and prints an episode for each row, and then watches for edits if that was asked for."""
    worker = RolloutWorker(job.spec, pools)
    save_times = _save_times(_watched_files(job))  # These are taken first, so that an edit during sampling is noticed.
    worker.job.adopt_chats(job.chats)  # The worker need not load the tokenizers again.

    prepared_items = await gather_or_cancel(_prepare_if_raw(job, worker, item) for item in picked_items)
    items = [item for item in prepared_items if item is not None]
    rollout_calls = (worker.rollout(item, episode_id=f"try-{index}") for index, item in enumerate(items))
    episodes = await gather_or_cancel(rollout_calls)
    print_results(_describe_rows(job, items, [episode.replies for episode in episodes]))
    if options.watch:
        await _score_again_after_each_edit(job, pools, items, episodes, save_times)


async def _prepare_if_raw(job: Job, worker: RolloutWorker, item: Item) -> Item | None:
    """Returns the row itself or, if it is raw, the first training row that it gives. None if it gives none."""
    task = job.for_source(item.source).task  # Each source may have a task of its own.
    if not task.is_raw(item.row):
        return item
    rows, _counts = await worker.prepare(item)
    if not rows:
        return None
    return Item(item.id, task.validate(rows[0]), item.source)


async def _score_again_after_each_edit(
    job: Job, pools: PoolClient, items: list[Item], episodes: list[Episode], save_times: SaveTimes
) -> None:
    """Reloads the task whenever a file is saved, and prints the episodes with their new rewards, until Ctrl-C."""
    previous_replies = [episode.replies for episode in episodes]
    while True:
        file_names = ", ".join(file.name for file in save_times) or "no file"
        say(f"Watching {file_names}. Ctrl-C ends it.")
        save_times = await _wait_for_edit(save_times)
        try:
            # The profile chooses the defaults for the hardware. Naming it keeps them, and `count_gpus` is never called.
            words = [*job.command_line_words, f"profile={job.settings.profile}"]
            edited_job = load_job(words, count_gpus=lambda: 0, command="try")
            edited_save_times = _save_times(_watched_files(edited_job))  # The edit may have named other files.
            worker = RolloutWorker(edited_job.spec, pools)
            save_times = edited_save_times  # The watched files change only once the edited task has loaded.
            worker.job.adopt_chats(job.chats)
            scored_replies = await gather_or_cancel(
                _score_again(worker, item, episode) for item, episode in zip(items, episodes, strict=True)
            )
        except RunError as error:  # The next edit may mend the fault.
            say(str(error))
            continue
        print_results(_describe_rows(edited_job, items, scored_replies, previous_replies))
        previous_replies = scored_replies


async def _score_again(worker: RolloutWorker, item: Item, episode: Episode) -> list[Reply]:
    """Returns copies of the episode's replies, in the same order, scored by the task that `worker` has loaded."""
    if not episode.replies:
        return []
    # Each reply is turned into a sample, the line of JSON that a run stores for it, and then rebuilt from that. The
    # rebuilt copy has nothing that the old reward function set. The copies are grouped by model, and
    # `pair_samples_with_replies` puts them back in the order of the samples.
    step = 0
    samples = [json.loads(json_line(reply_fields(step, episode, reply))) for reply in episode.replies]
    copies = replies_from_samples(samples)
    # The copies lack their tokens and sampling settings, which a reward may read, so those come from the originals.
    for reply, (_sample, reply_copy) in zip(episode.replies, pair_samples_with_replies(samples, copies), strict=True):
        for turn, turn_copy in zip(reply.turns, reply_copy.turns, strict=True):
            turn_copy.prompt_ids = turn.prompt_ids
            turn_copy.tokens = turn.tokens.copy()
            turn_copy.sampling_settings = turn.sampling_settings
    scored_copies = await worker.score(item, copies, episode.id)
    return [pair.reply for pair in pair_samples_with_replies(samples, scored_copies)]


def _watched_files(job: Job) -> list[Path]:
    """Returns the files that the rewards depend on: the config, and each source's task, functions and prompts."""
    files = []
    config_file = split_key_value_words(job.command_line_words).get("config")
    if config_file:
        files.append(Path(config_file).expanduser())
    for source_job in job.source_jobs:
        files.extend(source_job.spec.code.module.files)
        for function in source_job.spec.functions.values():
            files.extend(function.module.files)
        for prompt_file in source_job.settings.prompts.values():
            files.append(Path(prompt_file))
    return files


def _save_times(files: Iterable[Path]) -> SaveTimes:
    times: SaveTimes = {}
    for file in files:
        try:
            times[file] = file.stat().st_mtime_ns
        except FileNotFoundError:  # Some editors move a file aside while they save it.
            times[file] = None
    return times


async def _wait_for_edit(known_times: SaveTimes) -> SaveTimes:
    """Waits until any of the files has been saved again, and returns their new times."""
    while True:
        current_times = _save_times(known_times.keys())
        if current_times != known_times:
            return current_times
        await asyncio.sleep(POLL_S)


def _describe_rows(
    job: Job,
    items: Sequence[Item],
    replies_by_row: Sequence[list[Reply]],
    previous_replies_by_row: Sequence[list[Reply]] = (),
) -> Iterator[str]:
    """Yields the text that shows each row's prompts and replies, with any previous reward that was different."""
    for row_index, (item, replies) in enumerate(zip(items, replies_by_row, strict=True)):
        yield f"=== Row {item.id}"
        shown_prompt = None
        for reply_index, reply in enumerate(replies):
            first_prompt = reply.turns[0].prompt
            if first_prompt != shown_prompt:  # A prompt that consecutive replies share is shown only once.
                shown_prompt = first_prompt
                for message in first_prompt:
                    if message["content"]:
                        yield _labelled(message["role"], message["content"])
                gold_answer = job.for_source(item.source).task.gold_answer(item.row)
                if gold_answer is not None and reply_index == 0:
                    yield _labelled("gold", gold_answer)

            previous_reward = reply.reward
            if previous_replies_by_row:
                previous_reward = previous_replies_by_row[row_index][reply_index].reward
            yield _reply_heading(reply, previous_reward)
            yield from _reply_body(reply)


def _reply_heading(reply: Reply, previous_reward: float | None) -> str:
    """Returns a line such as `--- policy: reward 1; was 0; correct 1; cut off`."""
    clauses = [f"--- {reply.model}: reward {format_score(reply.reward)}"]
    if previous_reward != reply.reward:
        clauses.append(f"was {format_score(previous_reward)}")
    if reply.metrics:
        clauses.append(", ".join(f"{name} {format_score(value)}" for name, value in reply.metrics.items()))
    if reply.truncated:
        clauses.append("cut off")
    for fault in (reply.judge_failure, reply.failure, reply.dropped):
        if fault:
            clauses.append(fault)
    return escape_control_characters("; ".join(clauses))


def _reply_body(reply: Reply) -> Iterator[str]:
    """Yields the conversation after its first prompt, then what the task noted in `info`, and any judge's verdict."""
    first_prompt = reply.turns[0].prompt
    # `reply.prompt` is the last turn's prompt, which continues the first prompt with all the turns in between.
    for message in reply.prompt[len(first_prompt) :]:
        text = message["content"]
        for tool_call in message.get("tool_calls", []):
            text += json.dumps(tool_call["function"], ensure_ascii=False)
        yield _labelled(message["role"], text)
    yield _labelled("assistant", reply.text)
    for name, value in reply.info.items():
        if not isinstance(value, bytes):  # A picture cannot be printed.
            yield _labelled("info", f"{name}: {value}")
    if reply.verdict:
        yield _labelled("verdict", reply.verdict)


def _labelled(label: str, text: str) -> str:
    """Returns `text` behind a label. Further lines are indented, so that a model cannot fake raylrl's output."""
    lines = [escape_control_characters(line) for line in text.splitlines()]
    indent = " " * LABEL_WIDTH + LABEL_GAP
    return label.rjust(LABEL_WIDTH) + LABEL_GAP + f"\n{indent}".join(lines)

"""`raylrl chat RUN`: talks to a run's result, under the template and the system prompt that it was trained with."""

import asyncio
import json
import sys
import threading
from collections.abc import Sequence

from raylrl.cluster.connection import cluster_gpus
from raylrl.commands.arguments import load_job
from raylrl.console import print_results, printable, say
from raylrl.errors import PromptTooLong, UsageError
from raylrl.filesystem import Store, absolute, join_path
from raylrl.models.files import EXPORT_MARKER
from raylrl.records import Reply
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.tasks.job import Job

MAX_TOKENS = 512


def main(words: Sequence[str]) -> None:
    """Each line of standard input is a turn. Further words are settings, with the model as `policy`."""
    if not words or "=" in words[0]:
        raise UsageError("Name a run or an export: raylrl chat RUN_DIR.")
    folder = _export_in(absolute(words[0]))
    trained = json.loads(Store(folder).read(EXPORT_MARKER))
    own = [
        f"path={folder}",
        f"sampling.max_tokens={MAX_TOKENS}",
        *["chat_template=none"] * trained.get("is_raw", False),
    ]
    own += [f"chat_template_kwargs={json.dumps(trained.get('chat_template_kwargs', {}))}"]
    given = [
        "task=prompts",
        f"system_prompt={trained.get('system_prompt') or 'null'}",
        *(f"models.policy.{it}" for it in own),
    ]
    job = load_job([*given, *words[1:]], cluster_gpus, "chat")
    roles = job.serving_roles(["policy"])
    job = fit_to_gpus(job, roles)
    say(f"Talking to {folder}. An empty line begins a new conversation, and Ctrl-D ends.")
    run_with_pools(job, roles, lambda pools: _talk(job, pools))


def _export_in(place: str) -> str:
    store = Store(place)
    if store.has(EXPORT_MARKER):
        return place
    names = sorted(it.partition("/")[0] for it in store.sizes("final") if it.endswith(f"/{EXPORT_MARKER}"))
    if not names:
        raise UsageError(f"{place} holds no finished model. `raylrl export` makes one from a checkpoint.")
    if len(names) > 1:
        raise UsageError(f"This run has several policies. Name one, such as {join_path(place, 'final', names[0])}.")
    return join_path(place, "final", names[0])


async def _talk(job: Job, pools: PoolClient) -> None:
    policy, last = EpisodeContext(job, pools, "chat").model("policy"), list[Reply]()
    while line := await _next_line():
        try:
            if not (text := line.strip()):
                last = []
                continue
            last = await (policy.continue_from(last[0], text) if last else policy.sample(text))
        except PromptTooLong:
            say("The context is full. An empty line begins a new conversation.")
        else:
            print_results(map(printable, last[0].text.splitlines() or [""]))


async def _next_line() -> str:
    """From a daemon thread, as Ctrl-C would have to wait for one of asyncio's own."""
    loop, line = asyncio.get_running_loop(), asyncio.Future[str]()
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    threading.Thread(
        target=lambda: loop.call_soon_threadsafe(line.set_result, sys.stdin.readline()), daemon=True
    ).start()
    return await line

"""`raylrl chat RUN`: lets the user talk to the model that a run trained, in the terminal.

The model gets the chat template and the system prompt that it was trained with. Those are recorded in its *export*, the
folder that holds it as a Hugging Face model. Each line of standard input is one turn of the user's. A *job* is a task
with its checked settings. *Words* are the command line's arguments.
"""

import asyncio
import json
import sys
import threading
from collections.abc import Sequence

from raylrl.cluster.connection import count_cluster_gpus
from raylrl.commands.arguments import load_job
from raylrl.console import escape_control_characters, print_results, say
from raylrl.errors import PromptTooLong, UsageError
from raylrl.filesystem import Store, absolute_place, join_path
from raylrl.models.files import EXPORT_METADATA_FILE
from raylrl.records import Reply
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.in_process import run_with_pools
from raylrl.rollout.pool_client import PoolClient
from raylrl.sizing.fitting import fit_to_gpus
from raylrl.tasks.job import Job

MAX_TOKENS = 512


def main(words: Sequence[str]) -> None:
    """Chats with the run or export that the first word names. In further words, its model is `models.policy`."""
    if not words or "=" in words[0]:
        raise UsageError("Name a run or an export: raylrl chat RUN_DIR.")
    export_folder = _find_export(absolute_place(words[0]))
    user_settings = words[1:]  # These come last, so that they override the export's.
    job = load_job([*_settings_from_export(export_folder), *user_settings], count_cluster_gpus, command="chat")

    roles = job.serving_roles(["policy"])  # Only this model is started, and nothing is trained.
    job = fit_to_gpus(job, roles)  # This chooses the GPU counts and memory settings that the user left unset.
    say(f"Talking to {export_folder}. An empty line begins a new conversation, and Ctrl-D ends.")
    # This starts the model, and passes `_talk` the client through which to call it.
    run_with_pools(job, roles, lambda pools: _talk(job, pools))


def _find_export(place: str) -> str:
    """Returns `place` if it is an export itself, or else the export of the only policy of the run in `place`."""
    store = Store(place)
    if store.has(EXPORT_METADATA_FILE):
        return place

    policy_names = []
    sizes_by_file = store.file_sizes("final")  # A run exports each policy to final/POLICY/.
    for file in sizes_by_file:
        if file.endswith(f"/{EXPORT_METADATA_FILE}"):
            policy_names.append(file.split("/")[0])
    if not policy_names:
        raise UsageError(f"{place} holds no finished model. `raylrl export` makes one from a checkpoint.")
    first_export = join_path(place, "final", min(policy_names))
    if len(policy_names) > 1:
        raise UsageError(f"This run has several policies. Name one, such as {first_export}.")
    return first_export


def _settings_from_export(export_folder: str) -> list[str]:
    """Returns the `key=value` words that serve the exported model in the way in which it was trained."""
    training_facts = json.loads(Store(export_folder).read(EXPORT_METADATA_FILE))
    system_prompt = training_facts.get("system_prompt") or "null"
    template_kwargs = training_facts.get("chat_template_kwargs", {})
    words = [
        "task=prompts",  # A job needs a task, and this built-in one is for plain prompts.
        f"system_prompt={system_prompt}",
        f"models.policy.path={export_folder}",
        f"models.policy.sampling.max_tokens={MAX_TOKENS}",
    ]
    if training_facts.get("is_raw", False):  # The model was trained on plain text.
        words.append("models.policy.chat_template=none")
    words.append(f"models.policy.chat_template_kwargs={json.dumps(template_kwargs)}")
    return words


async def _talk(job: Job, pools: PoolClient) -> None:
    """Answers each line of standard input, until the input ends."""
    context = EpisodeContext(job, pools, episode_id="chat")  # This is the `ctx` through which a task calls models.
    policy = context.model("policy")
    last_reply: Reply | None = None
    while True:
        line = await _read_line()
        if not line:
            return
        user_text = line.strip()
        if not user_text:
            last_reply = None
            continue
        try:
            if last_reply is None:
                replies = await policy.sample(user_text)
            else:
                replies = await policy.continue_from(last_reply, user_text)
        except PromptTooLong:
            say("The context is full. An empty line begins a new conversation.")
            continue
        last_reply = replies[0]
        reply_lines = last_reply.text.splitlines() or [""]
        print_results(escape_control_characters(reply_line) for reply_line in reply_lines)


async def _read_line() -> str:
    """Returns the next line of standard input, or "" at its end.

    A daemon thread reads the line. With one of asyncio's own threads, Ctrl-C would have to wait for the read to end.
    """
    loop = asyncio.get_running_loop()
    line = asyncio.Future[str]()

    def read() -> None:
        loop.call_soon_threadsafe(line.set_result, sys.stdin.readline())

    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    threading.Thread(target=read, daemon=True).start()
    return await line

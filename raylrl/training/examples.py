"""Written answers as token sequences to train on: demonstrations for the warm-up and SFT, and pairs for DPO."""

import math

import numpy as np

from raylrl.errors import PromptTooLong
from raylrl.messages import Message, as_message, as_messages
from raylrl.records import Example, Row
from raylrl.tasks.job import Job


def written_example(job: Job, name: str, conversation: list[Message], limit: float = math.inf) -> Example | None:
    """Its last message gets the loss. None if it is over `limit` tokens. Raises ValueError, saying what is wrong."""
    chat = job.chat(name)
    if len(conversation) < 2 or conversation[-1]["role"] != "assistant":
        raise ValueError("a demonstration must be a prompt and then an assistant message")
    try:
        asked = job.prompt(as_messages(conversation[:-1], reasoning=True))
        conversation = [*asked, as_message(conversation[-1], len(conversation), reasoning=True)]
    except ValueError as error:
        raise ValueError(f"in its demonstration, {error}") from None
    try:
        prompt, reply = chat.encode_prompt(conversation[:-1]), chat.encode_last(conversation)
        length: float = len(prompt) + len(reply)
    except PromptTooLong:
        length = math.inf
    if length > limit:
        return None
    if length > chat.max_length:
        raise PromptTooLong(f"its demonstration exceeds models.{name}.max_model_len ({chat.max_length})")
    return Example(np.array(prompt + reply, np.int32), len(prompt))


def offline_examples(job: Job, row: Row) -> dict[str, list[Example]]:
    """By policy. Under DPO, each chosen answer is followed by its rejected one."""
    if job.settings.algo == "dpo":
        shown = {name: [it for pair in pairs for it in pair] for name, pairs in job.task.preferred(row).items()}
    else:
        shown = job.task.demonstrations(row)
    return {name: list(filter(None, (written_example(job, name, it) for it in each))) for name, each in shown.items()}


def check_examples(job: Job, row: Row) -> Row:
    if not (job.task.is_raw(row) or any(offline_examples(job, row).values())):
        lacking = "a chosen and a rejected answer" if job.settings.algo == "dpo" else "an answer, such as a completion"
        raise ValueError(f"algo={job.settings.algo} needs {lacking}, and the row has none")
    return row

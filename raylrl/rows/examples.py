"""Written answers as token sequences to train on: demonstrations for the warm-up and SFT, and pairs for DPO."""

import math

import numpy as np

from raylrl.conversation.reading import read_conversation
from raylrl.conversation.types import Conversation, Message
from raylrl.errors import PromptTooLong
from raylrl.records import Example, Row
from raylrl.tasks.job import Job


def taught(demonstrations: list[list[Message]]) -> list[Conversation]:
    """Those whose last turn is not marked as mere context. Raises ValueError for a bad one, saying what is wrong."""
    conversations = map(_read_demonstration, demonstrations)
    return [conversation for conversation in conversations if conversation.turns[-1].weight != 0]


def _read_demonstration(messages: list[Message]) -> Conversation:
    try:
        conversation = read_conversation(messages, ends_in_answer=True)
    except ValueError as error:
        raise ValueError(f"in its demonstration, {error}") from None
    if len(conversation.turns) < 2 or conversation.turns[-1].role != "assistant":
        raise ValueError("a demonstration must be a prompt and then an assistant message")
    for turn in conversation.turns:
        if turn.weight not in (None, 0, 1):
            raise ValueError(f"a turn has the weight {turn.weight:g}, and a turn is either taught (1) or not (0)")
        if turn.weight and turn.role != "assistant":
            raise ValueError(f"a turn of the {turn.role} is marked to be taught, and only the assistant's can be")
    return conversation


def written_example(job: Job, name: str, conversation: Conversation, limit: float = math.inf) -> Example | None:
    """Its last turn gets the loss. None if it is over `limit` tokens. Raises ValueError, saying what is wrong."""
    chat, most_for_prompt = job.chat(name), job.settings.data.max_prompt_tokens
    asked, answer = conversation.without_last_turn(), conversation.turns[-1]
    try:
        prompt, reply = chat.encode_demonstration([*job.prompt(asked.messages()), answer.message()])
        length: float = len(prompt) + len(reply)
    except PromptTooLong:
        length = math.inf
    if length > limit:
        return None
    if length > chat.max_length:
        raise PromptTooLong(f"its demonstration exceeds models.{name}.max_model_len ({chat.max_length})")
    if job.settings.is_offline and most_for_prompt and len(prompt) > most_for_prompt:
        raise PromptTooLong(
            f"the prompt is too long: {len(prompt)} tokens, and data.max_prompt_tokens is {most_for_prompt}"
        )
    return Example(np.array(prompt + reply, np.int32), len(prompt))


def offline_examples(job: Job, row: Row) -> dict[str, list[Example]]:
    """By policy. Under DPO, each chosen answer is followed by its rejected one."""
    if job.settings.algo == "dpo":
        shown = {name: _compared(pairs) for name, pairs in job.task.preferred(row).items()}
    else:
        shown = {name: taught(demonstrations) for name, demonstrations in job.task.demonstrations(row).items()}
    examples = {}
    for name, conversations in shown.items():
        made = [written_example(job, name, conversation) for conversation in conversations]
        examples[name] = [example for example in made if example]
    return examples


def _compared(pairs: list[tuple[list[Message], list[Message]]]) -> list[Conversation]:
    conversations = taught([messages for pair in pairs for messages in pair])
    if len(conversations) < 2 * len(pairs):
        raise ValueError("a chosen or a rejected answer has the weight 0, which leaves nothing to compare")
    return conversations


def check_examples(job: Job, row: Row) -> Row:
    if job.task.is_raw(row) or any(offline_examples(job, row).values()):
        return row
    if job.settings.algo == "dpo":
        raise ValueError("algo=dpo needs a chosen and a rejected answer, and the row has none")
    if any(job.task.demonstrations(row).values()):
        raise ValueError("each of its answers is marked as not to be taught")
    raise ValueError("algo=sft needs an answer, such as a completion, and the row has none")

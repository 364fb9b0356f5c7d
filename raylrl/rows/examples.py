"""Turns the answers that are written in data rows into token sequences to train on.

A *demonstration* is a conversation that ends in the assistant's answer. SFT, and the warm-up before RL, train on that
last turn, unless the row gives it the weight 0, which marks it as mere context. DPO trains on pairs of demonstrations:
a chosen one and a rejected one. SFT and DPO are *offline*, as nothing is sampled. A `Job` is a task with its settings.
A *taught* turn is one that the loss covers.
"""

import math

import numpy as np

from raylrl.conversation.reading import read_conversation
from raylrl.conversation.types import Conversation, Message
from raylrl.errors import PromptTooLong
from raylrl.records import Example, Row
from raylrl.tasks.job import Job


def demonstrations_to_train_on(demonstrations: list[list[Message]]) -> list[Conversation]:
    """Returns the demonstrations whose last turn is to be trained on. Raises ValueError for one that is malformed."""
    conversations = [_read_demonstration(messages) for messages in demonstrations]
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


def tokenize_demonstration(job: Job, name: str, conversation: Conversation, limit: float = math.inf) -> Example | None:
    """Returns the conversation in the tokens of the model `name`, with the loss on its last turn.

    Returns None if it has more than `limit` tokens. Raises `PromptTooLong`, a ValueError, if it is within that limit
    but does not fit the model's context, or if an offline run's `data.max_prompt_tokens` is exceeded.
    """
    chat = job.chat(name)  # This is the model's tokenizer with its chat template.
    prompt_messages = conversation.without_last_turn().messages()
    answer = conversation.turns[-1]
    try:
        prompt_ids, answer_ids = chat.encode_demonstration([*job.with_system_prompt(prompt_messages), answer.message()])
        length: float = len(prompt_ids) + len(answer_ids)
    except PromptTooLong:
        length = math.inf  # One of the next two checks then ends the function, before the missing ids are used.
    if length > limit:
        return None
    if length > chat.max_length:
        raise PromptTooLong(f"its demonstration exceeds models.{name}.max_model_len ({chat.max_length})")

    max_prompt_tokens = job.settings.data.max_prompt_tokens
    is_offline = not job.roles.runs_rollouts
    if is_offline and max_prompt_tokens and len(prompt_ids) > max_prompt_tokens:
        raise PromptTooLong(
            f"the prompt is too long: {len(prompt_ids)} tokens, and data.max_prompt_tokens is {max_prompt_tokens}"
        )
    return Example(np.array(prompt_ids + answer_ids, np.int32), prompt_length=len(prompt_ids))


def offline_examples(job: Job, row: Row) -> dict[str, list[Example]]:
    """Returns the row's examples for each trained model. Under DPO, each chosen one is followed by its rejected one."""
    if job.settings.algo == "dpo":
        pairs_by_model = job.task.preferred(row)  # Each pair is (chosen, rejected).
        conversations_by_model = {name: _read_pairs(pairs) for name, pairs in pairs_by_model.items()}
    else:
        demonstrations_by_model = job.task.demonstrations(row)
        conversations_by_model = {
            name: demonstrations_to_train_on(demonstrations) for name, demonstrations in demonstrations_by_model.items()
        }

    examples_by_model: dict[str, list[Example]] = {}
    for name, conversations in conversations_by_model.items():
        examples_by_model[name] = []
        for conversation in conversations:
            example = tokenize_demonstration(job, name, conversation)
            if example is not None:  # Without a `limit`, this is always true.
                examples_by_model[name].append(example)
    return examples_by_model


def _read_pairs(pairs: list[tuple[list[Message], list[Message]]]) -> list[Conversation]:
    """Returns the conversations of all pairs in one list: a chosen one, then its rejected one, and so on."""
    demonstrations = []
    for chosen, rejected in pairs:
        demonstrations += [chosen, rejected]
    conversations = demonstrations_to_train_on(demonstrations)
    if len(conversations) < len(demonstrations):
        raise ValueError("a chosen or a rejected answer has the weight 0, which leaves nothing to compare")
    return conversations


def check_examples(job: Job, row: Row) -> Row:
    """Returns the row unchanged if an offline run can train on it. Otherwise raises ValueError, saying why not."""
    if job.task.is_raw(row):  # The task has yet to prepare this row, so its answers cannot be checked.
        return row
    if any(offline_examples(job, row).values()):
        return row
    if job.settings.algo == "dpo":
        raise ValueError("algo=dpo needs a chosen and a rejected answer, and the row has none")
    if any(job.task.demonstrations(row).values()):
        raise ValueError("each of its answers is marked as not to be taught")
    raise ValueError("algo=sft needs an answer, such as a completion, and the row has none")

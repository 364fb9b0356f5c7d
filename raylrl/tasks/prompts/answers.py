"""A row's own answers, for SFT, the warm-up and DPO."""

from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, describe, messages_in
from raylrl.tasks.prompts.rows import (
    conversation_in,
    history_in,
    in_setting,
    is_same_text,
    is_same_turn,
    prompt_of,
    split_answers,
)

# Columns by which other trainers weigh a whole row, or its tokens.
WEIGHTS_OF_ROWS = ("weight", "loss_weight", "loss_scale", "loss_mask", "completion_mask", "assistant_masks")
RENAME = "If the column means something else, rename it with data.columns.NAME={column}"


def answer_in(row: Row, column: str) -> list[Message]:
    """The turns in a column that holds an answer: as text, as one message, or as a list of messages."""
    given = row.get(column)
    if given in (None, "", []):
        return []
    messages = given if isinstance(given, list) else messages_in(given)
    if messages:
        return _as_answers(messages)
    if isinstance(given, dict):
        raise ValueError(f"{column} is {describe(given)}; expected text or messages. Save an answer in JSON as text")
    answer = {"role": "assistant", "content": as_text(given)}
    if column == "completion" and row.get("reasoning_content"):
        answer["reasoning_content"] = row["reasoning_content"]
    return [answer]


def _as_answers(messages: list[Any]) -> list[Message]:
    """An answer may be empty, which a whole conversation may not."""
    try:
        return as_messages(messages)
    except ValueError:
        with_question = as_messages([*messages, {"role": "user", "content": "?"}])
        return with_question[:-1]


def demonstrations_in(row: Row, offer: list[Message], *, every_answer: bool, is_raw: bool) -> list[list[Message]]:
    """Conversations that each end in a turn to teach. `every_answer` adds a whole conversation's earlier ones."""
    prompt, completion = prompt_of(row, offer, is_raw=is_raw), answer_in(row, "completion")
    whole, first = prompt + completion, len(prompt)
    if every_answer and completion and isinstance(row["prompt"], str) and history_in(row):
        first = 1
    conversation = _conversation_beside(row)
    if len(conversation) > 1:  # A single message may be a whole dialogue in one text.
        asked, answers = split_answers(conversation)
        if completion and answers and not all(map(is_same_turn, reversed(completion), reversed(answers))):
            raise ValueError("messages ends in an answer, and completion is another. Keep one of the two")
        whole = in_setting(row, asked, offer) + (answers or completion)
        first = 1 if every_answer else len(whole) - len(answers or completion)
    ends = [end for end in range(first, len(whole)) if _is_an_answer(whole[end])]
    if ends:
        _check_is_no_bad_answer(row)
        _check_has_no_weight(row)
    return [whole[: end + 1] for end in ends]


def _is_an_answer(message: Message) -> bool:
    """An empty turn is a gap in the data. It would teach the model to say nothing, so it must be marked for that."""
    fields = ("tool_calls", "function_calls", "reasoning_content", "weight")
    return message["role"] == "assistant" and bool(message["content"].strip() or any(map(message.get, fields)))


def _conversation_beside(row: Row) -> list[Message]:
    """The row's whole conversation, if it has one and that is what the row teaches."""
    if not (given := messages_in(conversation_in(row))):
        return []
    conversation, prompt = as_messages(given), row["prompt"]
    # UltraChat's and No Robots' `prompt` repeats the text of one turn.
    last_asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if any(is_same_text(last_asked, message["content"]) for message in conversation):
        return conversation
    if row.get("completion"):
        return []
    raise ValueError("prompt is no part of messages, so it is unclear what is asked. Keep one of the two")


def _check_is_no_bad_answer(row: Row) -> None:
    for column, value in row.items():
        if column.lower() in ("label", "kto_tag") and as_label(value) == "false":
            advice = RENAME.format(column=column)
            raise ValueError(f"{column} is false, which marks a bad answer, and it would be taught. {advice}")


def _check_has_no_weight(row: Row) -> None:
    for column, value in row.items():
        if column.lower() in WEIGHTS_OF_ROWS and value is not None and as_label(value) not in ("1", "1.0", "true"):
            advice = RENAME.format(column=column)
            raise ValueError(f"{column} is {describe(value)}, and only turns can be marked, with 0 or 1. {advice}")


def pair_in(row: Row, offer: list[Message], *, is_raw: bool) -> tuple[list[Message], list[Message]] | None:
    """The conversations that end in the chosen answer and in the rejected one."""
    chosen, rejected = answer_in(row, "chosen"), answer_in(row, "rejected")
    if not chosen or not rejected:
        return None
    _check_has_no_weight(row)
    prompt = prompt_of(row, offer, is_raw=is_raw)
    if len(chosen) == 1 and len(rejected) == 1:
        return prompt + chosen, prompt + rejected
    # Some data sets repeat the prompt in both, perhaps with earlier turns than `prompt` has.
    *asked, answer = chosen
    is_same_prompt = len(chosen) == len(rejected) and all(map(is_same_turn, asked, rejected))
    last_asked = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"]
    if not is_same_prompt or not any(is_same_text(last_asked, message["content"]) for message in asked):
        raise ValueError("after their prompt, chosen and rejected must each be one answer")
    if not isinstance(row["prompt"], str) and sum(turn["role"] != "system" for turn in row["prompt"]) > len(asked):
        raise ValueError("chosen and rejected repeat only a part of their prompt")
    prompt = in_setting(row, asked, offer)
    return [*prompt, answer], [*prompt, rejected[-1]]

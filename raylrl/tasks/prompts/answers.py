"""Reads the answers that a row itself holds, for SFT, DPO and the warm-up (SFT before RL).

Every row here already has a `prompt` column. To *teach* an answer is to train on its tokens. A conversation's *closing
answers* are the assistant's turns at its very end.

`tools_messages` is a list with one message that describes the run's tools to the model, or is empty if the run has no
tools. `has_no_template` says that the policy has no chat template. A row's *options* are arguments for that template.
"""

from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, describe, messages_in
from raylrl.tasks.prompts.prompting import history_turns, prompt_of, with_system_tools_and_options
from raylrl.tasks.prompts.rows import (
    equal_ignoring_case_and_spaces,
    is_same_turn,
    raw_conversation_in,
    split_off_closing_answers,
)

# Other trainers use these columns to weigh a whole row or its tokens, or to mark an answer as bad. raylrl does neither,
# so it refuses a row that would be taught differently there.
WEIGHT_COLUMNS = ("weight", "loss_weight", "loss_scale", "loss_mask", "completion_mask", "assistant_masks")
GOOD_OR_BAD_COLUMNS = ("label", "kto_tag")
NEUTRAL_WEIGHTS = ("1", "1.0", "true")
RENAME_ADVICE = "If the column means something else, rename it with data.columns.NAME={column}"
# An assistant's message with no text is still an answer if it has one of these.
ANSWER_FIELDS = ("tool_calls", "function_calls", "reasoning_content", "weight")


def answer_turns(row: Row, column: str) -> list[Message]:
    """Returns the turns in a column that holds an answer as text, as one message, or as a list of messages."""
    value = row.get(column)
    if value in (None, "", []):
        return []
    # `messages_in` finds one message, or a list of messages written as text. It returns None for any other value.
    raw_messages = value if isinstance(value, list) else messages_in(value)
    if raw_messages:
        return _parse_answers(raw_messages)
    if isinstance(value, dict):
        raise ValueError(f"{column} is {describe(value)}; expected text or messages. Save an answer in JSON as text")
    answer = {"role": "assistant", "content": as_text(value)}
    if column == "completion" and row.get("reasoning_content"):
        answer["reasoning_content"] = row["reasoning_content"]
    return [answer]


def _parse_answers(raw_messages: list[Any]) -> list[Message]:
    """Returns the messages, checked and in the standard role-and-content form. They may all be empty."""
    try:
        return as_messages(raw_messages)
    except ValueError:
        # `as_messages` refuses a conversation with no text, so a placeholder is added. Any other fault is raised again.
        placeholder = {"role": "user", "content": "?"}
        return as_messages([*raw_messages, placeholder])[:-1]


def demonstrations_in(
    row: Row, tools_messages: list[Message], *, every_answer: bool, has_no_template: bool
) -> list[list[Message]]:
    """Returns the conversations to teach, each of which ends in one of the row's answers.

    Normally only the closing answers are taught. With `every_answer`, so are the earlier answers in a whole
    conversation or in the column `history`.
    """
    prompt = prompt_of(row, tools_messages, has_no_template=has_no_template)
    completion = answer_turns(row, "completion")
    messages = prompt + completion
    first_taught_index = len(prompt)
    # Only a prompt that is plain text has the turns of `history` put before it.
    if every_answer and completion and isinstance(row["prompt"], str) and history_turns(row):
        first_taught_index = 1  # A conversation's first message has no prompt before it, so it is never taught.

    conversation = _conversation_to_teach(row)
    # A single message may hold a whole "Human: ... Assistant: ..." dialogue, which `prompt` already has as turns.
    if len(conversation) > 1:
        leading_turns, closing_answers = split_off_closing_answers(conversation)
        _check_answers_agree(completion, closing_answers)
        leading_messages = with_system_tools_and_options(row, leading_turns, tools_messages)
        messages = leading_messages + (closing_answers or completion)
        first_taught_index = 1 if every_answer else len(leading_messages)

    answer_indices = [index for index in range(first_taught_index, len(messages)) if _is_an_answer(messages[index])]
    if answer_indices:
        _check_is_not_marked_bad(row)
        _check_has_no_weight(row)
    return [messages[: index + 1] for index in answer_indices]


def _check_answers_agree(completion: list[Message], closing_answers: list[Message]) -> None:
    """Refuses a row whose completion differs from its closing answers. Only the last turns that both have count."""
    for completion_turn, closing_turn in zip(reversed(completion), reversed(closing_answers), strict=False):
        if not is_same_turn(completion_turn, closing_turn):
            raise ValueError("messages ends in an answer, and completion is another. Keep one of the two")


def _is_an_answer(message: Message) -> bool:
    """Returns whether the message is an assistant's turn that can be taught.

    An empty turn is taken for a gap in the data, as it would teach the model to say nothing. To teach that on purpose,
    a row gives the turn a `weight`.
    """
    if message["role"] != "assistant":
        return False
    return bool(message["content"].strip()) or any(message.get(field) for field in ANSWER_FIELDS)


def _conversation_to_teach(row: Row) -> list[Message]:
    """Returns the row's whole conversation.

    Returns [] if the row has none. It also returns [] if the conversation is unrelated to the row's `prompt`, and the
    row has a `completion` to teach instead.
    """
    raw_messages = messages_in(raw_conversation_in(row))
    if not raw_messages:
        return []
    conversation = as_messages(raw_messages)
    if _repeats_the_prompt(conversation, row):  # As in the data sets UltraChat and No Robots.
        return conversation
    if row.get("completion"):
        return []
    raise ValueError("prompt is no part of messages, so it is unclear what is asked. Keep one of the two")


def _repeats_the_prompt(messages: list[Message], row: Row) -> bool:
    """Returns whether any of the messages has the text with which the row's `prompt` ends."""
    prompt = row["prompt"]
    last_text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return any(equal_ignoring_case_and_spaces(last_text, message["content"]) for message in messages)


def _check_is_not_marked_bad(row: Row) -> None:
    """Refuses a row that a column such as KTO's `label` marks as a bad answer, in any spelling of "false"."""
    for column, value in row.items():
        if column.lower() in GOOD_OR_BAD_COLUMNS and as_label(value) == "false":
            advice = RENAME_ADVICE.format(column=column)
            raise ValueError(f"{column} is false, which marks a bad answer, and it would be taught. {advice}")


def _check_has_no_weight(row: Row) -> None:
    """Refuses a row that has a weight other than 1, or a mask, in one of `WEIGHT_COLUMNS`."""
    for column, value in row.items():
        if column.lower() in WEIGHT_COLUMNS and value is not None and as_label(value) not in NEUTRAL_WEIGHTS:
            advice = RENAME_ADVICE.format(column=column)
            raise ValueError(f"{column} is {describe(value)}, and only turns can be marked, with 0 or 1. {advice}")


def preference_pair_in(
    row: Row, tools_messages: list[Message], *, has_no_template: bool
) -> tuple[list[Message], list[Message]] | None:
    """Returns the conversations that end in the chosen answer and in the rejected one, or None if either is missing."""
    chosen = answer_turns(row, "chosen")
    rejected = answer_turns(row, "rejected")
    if not chosen or not rejected:
        return None
    _check_has_no_weight(row)
    prompt = prompt_of(row, tools_messages, has_no_template=has_no_template)
    if len(chosen) == 1 and len(rejected) == 1:
        return prompt + chosen, prompt + rejected

    # Some data sets repeat the prompt in both columns, perhaps with earlier turns than `prompt` has.
    *repeated_prompt, chosen_answer = chosen
    *rejected_prompt, rejected_answer = rejected
    if not _are_same_turns(repeated_prompt, rejected_prompt) or not _repeats_the_prompt(repeated_prompt, row):
        raise ValueError("after their prompt, chosen and rejected must each be one answer")
    if not isinstance(row["prompt"], str):
        prompt_turns = [turn for turn in row["prompt"] if turn["role"] != "system"]
        if len(prompt_turns) > len(repeated_prompt):
            raise ValueError("chosen and rejected repeat only a part of their prompt")
    prompt = with_system_tools_and_options(row, repeated_prompt, tools_messages)
    return [*prompt, chosen_answer], [*prompt, rejected_answer]


def _are_same_turns(first_turns: list[Message], second_turns: list[Message]) -> bool:
    if len(first_turns) != len(second_turns):
        return False
    return all(is_same_turn(first, second) for first, second in zip(first_turns, second_turns, strict=True))

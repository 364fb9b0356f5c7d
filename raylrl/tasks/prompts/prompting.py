"""Builds the policy's prompt from a row whose `prompt` column holds plain text or a list of messages.

Other columns may add to the prompt: earlier turns, a system message, tools, and options for the chat template.

Two roles here are raylrl's own. A first message with the role "tools" holds the schemas of the tools that the model is
offered. A last message with the role "prefill" holds text that the reply is made to begin with.

The data set hh-rlhf (HH) holds a whole "Human: ... Assistant: ..." dialogue in one text. To *unfold* such a text is to
split it into turns, and to drop its last answer.

Of the helpers from raylrl, `messages_in` returns the unparsed messages that a cell holds, or None if it holds anything
else. `as_messages` then parses and checks them.
"""

import re
from typing import Any

from raylrl import Message, Row, as_label, as_messages, as_text, describe, embedded_value, messages_in, unfolded
from raylrl.tasks.prompts.rows import (
    HH_ASSISTANT_CUE,
    HH_HUMAN_CUE,
    equal_ignoring_case_and_spaces,
    raw_conversation_in,
)

# A special token with which chat templates begin, such as <|im_start|>, <bos> or [INST]. \uff5c is DeepSeek's bar.
TEMPLATE_MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<(s|bos|start_of_turn)>|\[(INST|gMASK)\]")


def prompt_of(row: Row, tools_messages: list[Message], *, has_no_template: bool = False) -> list[Message]:
    """Returns the row's prompt as messages. As in TRL, the reply continues a last message from the assistant.

    `tools_messages` offers the run's tools, which replace the row's own. It is empty if the run has none.

    A "Human: ... Assistant: ..." dialogue within one text is unfolded into its turns. If the policy `has_no_template`,
    such a text stays as it is.
    """
    prompt = row["prompt"]
    if isinstance(prompt, str) and TEMPLATE_MARKER.match(prompt):
        if _system_text(row).strip() not in prompt:
            raise ValueError("the prompt has been through a chat template, so its system column cannot be added to it")
        # `is_templated` keeps the chat template from being applied a second time.
        return [*tools_messages, {"role": "user", "content": prompt, "is_templated": True}]

    if isinstance(prompt, str):
        turns = _turns_for_text(prompt, row, has_no_template)
    elif has_no_template:
        turns = prompt
    else:
        turns = unfolded(prompt)

    *earlier_turns, last_turn = turns
    if earlier_turns and last_turn["role"] == "assistant":
        if "tool_calls" in last_turn or "reasoning_content" in last_turn:
            raise ValueError("a prompt's last message is continued, so it can have neither tool calls nor reasoning")
        last_turn = {"role": "prefill", "content": last_turn["content"]}
    return with_system_tools_and_options(row, [*earlier_turns, last_turn], tools_messages)


def _turns_for_text(text: str, row: Row, has_no_template: bool) -> list[Message]:
    """Returns the turns for a prompt that is plain text, after any earlier turns that the row has."""
    turns = [{"role": "user", "content": text}] if has_no_template else _unfolded_dialogue(text, row)
    conversation = _conversation_up_to(text, row)
    if conversation:
        return conversation
    return history_turns(row) + turns


def _unfolded_dialogue(text: str, row: Row) -> list[Message]:
    """Returns the turns of an hh-rlhf dialogue. Any other text becomes one message from the user.

    If the dialogue ends in the start of an answer, that start is kept only if the row has a `completion`, which is
    then taken to go on from it.
    """
    turns = unfolded([{"role": "user", "content": text}])
    _, cue, after_last_cue = text.rpartition(HH_ASSISTANT_CUE)
    was_folded = bool(cue) and turns[-1]["content"] != text
    ends_in_answer = bool(after_last_cue.strip()) and HH_HUMAN_CUE not in after_last_cue
    if was_folded and ends_in_answer and row.get("completion"):
        turns.append({"role": "assistant", "content": after_last_cue.lstrip()})
    return turns


def _conversation_up_to(text: str, row: Row) -> list[Message]:
    """Returns the row's conversation up to the question that `text` repeats, or [] if there is no such question.

    The conversation is in the column `messages` or `conversations`.

    In the data set UltraChat, `prompt` repeats one of the conversation's questions. In No Robots, it may repeat the
    system message instead, and then stands for the question that follows.
    """
    raw_messages = messages_in(raw_conversation_in(row))
    if not raw_messages:
        return []
    conversation = as_messages(raw_messages)
    has_found_text = False
    for index, message in enumerate(conversation):
        if not has_found_text:
            has_found_text = equal_ignoring_case_and_spaces(message["content"], text)
        if has_found_text and message["role"] == "user":
            return conversation[: index + 1]
    return []


def history_turns(row: Row) -> list[Message]:
    """Returns the turns in the column `history`, which holds messages or Alpaca's [question, answer] pairs.

    A `history` in any other form is an ordinary column, and gives no turns.
    """
    history = row.get("history")
    if not history:
        return []
    raw_messages = messages_in(history)
    if raw_messages:
        return as_messages(raw_messages)
    pairs = _cell_value(history)
    if not isinstance(pairs, list):
        return []
    turns = []
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            return []
        question, answer = pair
        if not isinstance(question, str):
            return []
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": as_text(answer)})
    return turns


def with_system_tools_and_options(row: Row, turns: list[Message], tools_messages: list[Message]) -> list[Message]:
    """Returns the turns with what the row's other columns add: a system message, tools, and the template's options.

    The tools are those of `tools_messages`, or else those in the row's columns, or else those that `turns` begin with.
    """
    tools_in_turns = []
    if turns[0]["role"] == "tools":
        tools_in_turns = turns[:1]
        turns = turns[1:]
    system_text = _system_text(row)
    if system_text and not any(turn["role"] == "system" for turn in turns):
        turns = [{"role": "system", "content": system_text}, *turns]

    offered_tools = tools_messages or _tools_in_columns(row) or tools_in_turns
    first_message, *later_messages = [*offered_tools, *turns]
    options = _template_options(row)
    if options:  # The template's options travel on a conversation's first message.
        first_message = first_message | {"chat_template_kwargs": options}
    return [first_message, *later_messages]


def _system_text(row: Row) -> str:
    """Returns the text of the prompt's own system message, or else of a column that holds one, or else ""."""
    first_item = row["prompt"][0]  # This is a message, or the first character of a plain text.
    system_in_prompt = None
    if isinstance(first_item, dict) and first_item["role"] == "system":
        system_in_prompt = first_item["content"]
    system = system_in_prompt or row.get("system") or row.get("system_prompt")
    return as_text(system) if system else ""


def _tools_in_columns(row: Row) -> list[Message]:
    """Returns a list with the message that offers the tools in the row's columns, or [] if there are none."""
    schemas = row.get("tools") or _schemas_in_functions(row)
    if not schemas:
        return []
    # `as_messages` parses and checks the schemas, but accepts only a whole conversation.
    placeholder = {"role": "user", "content": "?"}
    return as_messages([{"role": "tools", "tools": schemas}, placeholder])[:-1]


def _schemas_in_functions(row: Row) -> list[Any]:
    """Returns the schemas in `functions`, OpenAI's older name for `tools`. If that holds anything else, returns []."""
    functions = _cell_value(row.get("functions"))
    if isinstance(functions, list) and all(isinstance(entry, dict) and "parameters" in entry for entry in functions):
        return functions
    return []


def _template_options(row: Row) -> dict[str, Any]:
    """Returns the chat template's options from the column `chat_template_kwargs`, and from verl's `enable_thinking`."""
    options = {}
    enable_thinking = row.get("enable_thinking")
    if enable_thinking is not None:
        label = as_label(enable_thinking)  # The value as stripped, lower-case text.
        if label not in ("true", "false"):
            raise ValueError(f"enable_thinking is {describe(enable_thinking)}; expected true or false")
        options["enable_thinking"] = label == "true"

    cell = row.get("chat_template_kwargs")
    if cell:
        template_kwargs = _cell_value(cell)
        if not isinstance(template_kwargs, dict):
            raise ValueError(f"chat_template_kwargs is {describe(cell)}; expected an object")
        # Parquet gives each row every key that any row has, with a null where the row had none.
        options |= {key: value for key, value in template_kwargs.items() if value is not None}
    return options


def _cell_value(cell: Any) -> Any:
    """Returns the list or object that a table's cell holds as text, or None for other text. Non-text stays as it is."""
    return embedded_value(cell) if isinstance(cell, str) else cell

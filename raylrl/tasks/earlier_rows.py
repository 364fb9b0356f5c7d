"""Puts rows into exactly the form that release 0.1.0 gave them, so that runs of that release keep their held-out rows.

That release chose the held-out rows by each row's exact form, down to the order of a message's keys. This file is a
frozen copy of how it named a row's columns, normalised its messages and chose the id of its conversation. Never change
what this file returns, not even to fix a fault.

Nothing is checked here, so a row that release 0.1.0 would have refused may raise one of `UNREADABLE_ROW_ERRORS`.
A job is a task together with its settings. `Task.prepare` makes training rows from raw logs.
"""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from raylrl.conversation.types import Message
from raylrl.records import Row
from raylrl.tasks.api import Task
from raylrl.tasks.job import Job
from raylrl.values import embedded_value

UNREADABLE_ROW_ERRORS = (AttributeError, IndexError, KeyError, TypeError, ValueError)
COPIED_TASK_MODULES = (
    "prompts.environment",
    "prompts.task",
    "code.task",
    "gsm8k.task",
    "text2chart.task",
    "writing.task",
)
"""The modules, under `raylrl.tasks`, of the built-in tasks whose treatment of rows is copied here.

A task that derives from several of them is treated as the one that is listed first.
"""
ROLE_OF_SPEAKER = {
    "human": "user",
    "developer": "system",
    "observation": "tool",
    "gpt": "assistant",
    "model": "assistant",
    "chatgpt": "assistant",
}
SEPARATORS = re.compile(r"[\s_\-\ufeff\u200b]+")
"""White space, underscores, hyphens, and two invisible characters: the byte order mark and the zero-width space."""
ASSISTANT_CUE = "\n\nAssistant:"
"""What precedes each answer in a conversation that is written as one text, as in Anthropic's HH data."""
CODE_PROMPT_COLUMNS = ("prompt", "question", "text", "messages")


class EarlierRowReader:
    """Treats rows as one job's task treated them in release 0.1.0."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._task = job.task
        self._built_in_module = _built_in_module_of(job.task)
        self._has_own_ids = not self._task.conversation_id.__module__.startswith("raylrl.")
        """Whether the user's own code defines the task's `conversation_id`."""
        self._parses_messages: bool | None = None
        """Whether the user's `Task.validate` replaces a row's `messages`. It is None until a row has shown that."""

    def rename_columns(self, row: Row) -> Row:
        """Returns a row of the file with the task's names for its columns."""
        row = _with_sharegpt_system_turn(row)
        # A task that declares no `columns` may read any column by the file's name for it, so those names are kept.
        file_column_by_task_column = _file_column_by_task_column(
            list(row), self._known_columns, self._job.settings.data.columns, keeps_file_columns=not self._task.columns
        )
        row = {task_column: row[file_column] for task_column, file_column in file_column_by_task_column.items()}
        for name in ("id", "session_id"):
            if isinstance(row.get(name), float) and row[name].is_integer():
                row[name] = int(row[name])
        return row

    def as_validated_in_0_1_0(self, file_row: Row | None, todays_row: Row) -> Row:
        """Returns what `Task.validate` returned for a row in 0.1.0.

        The result is `todays_row` if this file has no special treatment for the task, or if that treatment raises.

        `file_row` is the row as `rename_columns` returns it. It is None for a row that `Task.prepare` has made,
        which is in no file. `todays_row` is what `Task.validate` returns for the row today.
        """
        with suppress(*UNREADABLE_ROW_ERRORS):
            if file_row is not None and self._built_in_module == "prompts.task":
                return _with_prompt(file_row)
            if file_row is not None and self._built_in_module == "prompts.environment":
                has_prompt = "prompt" in file_row or "messages" in file_row
                return _with_prompt(file_row) if has_prompt else file_row
            if self._built_in_module == "writing.task" and todays_row.get("unjoined_prompt"):
                # The task `tldr` adds that column for a post that is a list of sentences, which 0.1.0 did not join.
                row = dict(todays_row)
                row["prompt"] = row.pop("unjoined_prompt")
                return row
            if "messages" in todays_row and not self._built_in_module:
                return todays_row | {"messages": self._messages(file_row, todays_row)}
        return todays_row

    def first_prompt_by_policy(self, row: Row) -> dict[str, list[Message]]:
        """Returns each policy's first prompt for a row from `as_validated_in_0_1_0`."""
        if self._built_in_module == "prompts.task":
            row = row | {"system": None}  # Release 0.1.0 left that column out of the prompt.
        return self._task.first_prompts(row)

    def conversation_id(self, row: Row) -> str:
        """Returns the key by which a row from `as_validated_in_0_1_0` was held out or not."""
        if self._has_own_ids:
            return self._task.conversation_id(row)
        match self._built_in_module:
            case "prompts.environment":
                return repr(row.get("session_id", row))
            case "prompts.task" if row.get("session_id") is None:
                return repr(row["prompt"])
            case "code.task":
                prompts = (row[name] for name in CODE_PROMPT_COLUMNS if row.get(name) is not None)
                return repr(_as_messages(next(prompts)))
            case "gsm8k.task":
                return str(row["question"])
            case "text2chart.task":
                return str(row["description"])
            case "writing.task":
                writing_task = cast(Any, self._task)
                return str(writing_task.source(row))  # This is the text that the policy is to write about.
        return self._task.conversation_id(row)

    @cached_property
    def _known_columns(self) -> dict[str, str]:
        """The task's name for each column that it knows, keyed by the column's `_plain_name`."""
        common_columns = {"messages": "messages", "conversations": "messages", "id": "id", "sessionid": "session_id"}
        return common_columns | {_plain_name(name): name for name in self._task.columns}

    def _messages(self, file_row: Row | None, todays_row: Row) -> Any:
        """Returns a validated row's `messages` as in 0.1.0, for a task that is not in `COPIED_TASK_MODULES`."""
        if file_row is None or "messages" not in file_row:
            return _as_messages(todays_row["messages"])
        if type(self._task).validate is Task.validate:
            return _as_messages(file_row["messages"])
        if self._parses_messages is None:
            # This builds a new instance of the task, as a user's task may remember the rows that it has seen.
            new_task = self._job.spec.build()
            validated_row = new_task.validate(dict(file_row))
            self._parses_messages = validated_row["messages"] is not file_row["messages"]
        if isinstance(todays_row["messages"], str):
            return todays_row["messages"]
        if not self._parses_messages:
            return file_row["messages"]

        from_file = _as_messages(file_row["messages"])
        from_task = _as_messages(todays_row["messages"])
        # Today a row's `system` column is put before its messages when the row is read. Release 0.1.0 did not do that.
        from_system_column = {"role": "system", "content": file_row.get("system")}
        if from_task[0] == from_system_column and from_file[0] != from_system_column:
            from_task = from_task[1:]
        # If the task changes no text, then in 0.1.0 it passed on the messages exactly as they were read from the file.
        if _contents_of(from_file) == _contents_of(from_task):
            return from_file
        return from_task


def _built_in_module_of(task: Task) -> str | None:
    """Returns the first of `COPIED_TASK_MODULES` that defines the task's class or a base class of it, or None."""
    modules = [task_class.__module__ for task_class in type(task).__mro__]
    for name in COPIED_TASK_MODULES:
        if f"raylrl.tasks.{name}" in modules:
            return name
    return None


def _contents_of(messages: list[Message]) -> list[Any]:
    return [message["content"] for message in messages]


def _plain_name(name: str) -> str:
    """Returns a column's name without its separators and letter case, so `Session ID` gives `sessionid`."""
    return SEPARATORS.sub("", name).casefold()


def _with_sharegpt_system_turn(row: Row) -> Row:
    """Returns a ShareGPT row with its `system` column as its first turn, unless it has a system turn already."""
    turns = row.get("conversations")
    if not isinstance(turns, list) or not row.get("system"):
        return row
    speakers = [turn.get("from", turn.get("role")) for turn in turns if isinstance(turn, dict)]
    if "system" in speakers:
        return row
    return row | {"conversations": [{"from": "system", "value": row["system"]}, *turns]}


def _file_column_by_task_column(
    file_columns: Sequence[str],
    known: Mapping[str, str],
    mapped_by_user: Mapping[str, str],
    *,
    keeps_file_columns: bool,
) -> dict[str, str]:
    """Returns, for each column that the task gets, the file's name for that column.

    `known` maps each `_plain_name` to the task's name for that column. `mapped_by_user` is the setting `data.columns`.
    With `keeps_file_columns`, the task gets a renamed column under the file's name too.
    """
    # The names are reversed so that the first wins if two have the same plain form.
    file_column_by_plain_name = {_plain_name(name): name for name in reversed(file_columns)}
    mapped_columns = {}
    for task_column, users_column in mapped_by_user.items():
        if users_column in file_columns:
            mapped_columns[task_column] = users_column
        else:
            mapped_columns[task_column] = file_column_by_plain_name[_plain_name(users_column)]
    other_columns = {}
    for file_column in file_columns:
        if file_column in mapped_columns.values():
            continue
        task_column = known.get(_plain_name(file_column), file_column.strip())
        if task_column in file_columns:  # A column that has exactly that name keeps it.
            task_column = file_column
        other_columns[task_column] = file_column
        if keeps_file_columns:
            other_columns.setdefault(file_column.strip(), file_column)
    return other_columns | mapped_columns


def _with_prompt(row: Row) -> Row:
    """Returns the row as the `prompts` task validated it: with a `prompt`, and any closing answer as `completion`."""
    row = dict(row)
    for column in ("reward_model", "extra_info"):  # These columns of verl's format may be JSON text.
        if isinstance(row.get(column), str) and row[column].lstrip().startswith("{"):
            with suppress(ValueError):
                row[column] = json.loads(row[column])
    conversation = row.get("messages")
    if conversation is None:
        conversation = row.get("conversations")
    if row.get("prompt") is None and not conversation:
        row |= _split_off_common_prompt(row["chosen"], row["rejected"])

    if row.get("prompt") is not None:
        messages = _as_messages(row["prompt"])
        is_plain_text = messages == [{"role": "user", "content": row["prompt"]}]
        return row if is_plain_text else row | {"prompt": messages}

    messages = _as_messages(conversation, keeps_reasoning=True)
    while messages[-1]["role"] == "assistant":
        answer = messages.pop()
        if not row.get("completion"):
            row["completion"] = [answer]
    return row | {"prompt": _as_messages(messages)}


def _split_off_common_prompt(chosen: Any, rejected: Any) -> Row:
    """Returns the `prompt` with which both conversations begin, and the `chosen` and `rejected` remainders."""
    # A text may also spell out a list of messages, as a table's cell does. `embedded_value` returns that list, or None.
    are_plain_texts = isinstance(chosen, str) and isinstance(rejected, str) and not embedded_value(chosen)
    if are_plain_texts:
        before_cue, cue, _ = os.path.commonprefix([chosen, rejected]).rpartition(ASSISTANT_CUE)
        prompt = before_cue + cue
        return {"prompt": prompt, "chosen": chosen[len(prompt) :].strip(), "rejected": rejected[len(prompt) :].strip()}
    chosen_messages = _as_messages(chosen, keeps_reasoning=True)
    rejected_messages = _as_messages(rejected, keeps_reasoning=True)
    most_shared = min(len(chosen_messages), len(rejected_messages)) - 1  # Each side keeps at least its last message.
    shared_count = 0
    while shared_count < most_shared and chosen_messages[shared_count] == rejected_messages[shared_count]:
        shared_count += 1
    return {
        "prompt": chosen_messages[:shared_count],
        "chosen": chosen_messages[shared_count:],
        "rejected": rejected_messages[shared_count:],
    }


def _as_messages(conversation: Any, *, keeps_reasoning: bool = False) -> list[Message]:
    """Returns the normalised messages of a list of turns, of such a list written as text, or of one plain text."""
    if isinstance(conversation, str):
        turns = embedded_value(conversation)  # The list or object that the text spells out, or None.
        if not turns or not isinstance(turns, list) or not all(_names_a_speaker(turn) for turn in turns):
            return [{"role": "user", "content": conversation}]
        conversation = turns
    messages = []
    for number, turn in enumerate(conversation, start=1):
        messages.append(_as_message(turn, number, keeps_reasoning))

    # A tool's result that lacks the tool's name gets it from the call that it answers.
    tool_names_by_call_id = {}
    for message in messages:
        for call in message.get("tool_calls", []):
            tool_names_by_call_id[call["id"]] = call["function"]["name"]
    for message in messages:
        if message.get("tool_call_id") in tool_names_by_call_id:
            message.setdefault("name", tool_names_by_call_id[message["tool_call_id"]])
    return messages


def _names_a_speaker(turn: Any) -> bool:
    return isinstance(turn, dict) and any(key.strip().lower() in ("role", "from") for key in turn)


def _as_message(turn: dict[str, Any], number: int, keeps_reasoning: bool) -> Message:
    """Returns one normalised message. `number` counts the turns from 1. The order of the keys is part of the result."""
    if "role" not in turn or "content" not in turn:
        turn = {str(key).strip().lower(): value for key, value in turn.items()}
    speaker = unicodedata.normalize("NFKC", str(turn.get("role", turn.get("from")))).strip().lower()
    role = ROLE_OF_SPEAKER.get(speaker, speaker)
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    message = {"role": role, "content": content or ""}

    if role == "tool":
        for key in ("name", "tool_call_id"):
            if isinstance(turn.get(key), str):
                message[key] = turn[key]
    # "tools" is raylrl's own role, for the message that holds the tools' schemas.
    if role == "tools" and isinstance(turn.get("tools"), list):
        message["tools"] = turn["tools"]
    if role == "assistant" and keeps_reasoning and isinstance(turn.get("reasoning_content"), str):
        message["reasoning_content"] = turn["reasoning_content"]
    for key in ("chat_template_kwargs", "is_templated"):
        if turn.get(key):
            message[key] = turn[key]

    calls = turn.get("tool_calls")
    if role == "assistant" and calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_as_call(call, number) for call in calls]
    return message


def _as_call(call: dict[str, Any], turn_number: int) -> dict[str, Any]:
    """Returns one normalised tool call. A call without an id gets one from the number of its turn."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    normalised_function = {"name": str(function["name"]), "arguments": dict(arguments)}
    call_id = str(call.get("id") or f"call{turn_number:05}")
    return {"id": call_id, "type": "function", "function": normalised_function}

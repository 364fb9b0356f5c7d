"""Rows as they were spelled before they had an identity. Runs of that time were split by that very spelling.

This is a frozen copy, so that those runs keep their held-out rows whatever becomes of the readers. Never improve it.
It checks nothing, so a row that was not valid then may raise one of `NOT_READABLE_THEN`.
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

ROLES = {"human": "user", "developer": "system", "observation": "tool"}
ROLES |= {"gpt": "assistant", "model": "assistant", "chatgpt": "assistant"}
BUILT_IN = ("prompts.environment", "prompts.task", "code.task", "gsm8k.task", "text2chart.task", "writing.task")
NOT_READABLE_THEN = (AttributeError, IndexError, KeyError, TypeError, ValueError)


class EarlierRows:
    def __init__(self, job: Job) -> None:
        self._job, self._task = job, job.task
        modules = [kind.__module__ for kind in type(job.task).__mro__]
        self._built_in = next((name for name in BUILT_IN if f"raylrl.tasks.{name}" in modules), None)
        self._has_own_ids = not self._task.conversation_id.__module__.startswith("raylrl.")
        self._parses_messages: bool | None = None

    def with_named_columns(self, row: Row) -> Row:
        """A row of the file, with the task's names for its columns."""
        turns = row.get("conversations")
        if isinstance(turns, list) and row.get("system"):
            speakers = [turn.get("from", turn.get("role")) for turn in turns if isinstance(turn, dict)]
            if "system" not in speakers:
                row = row | {"conversations": [{"from": "system", "value": row["system"]}, *turns]}
        names = _names(list(row), self._known_columns, self._job.settings.data.columns, not self._task.columns)
        row = {ours: row[theirs] for ours, theirs in names.items()}
        for name in ("id", "session_id"):
            if isinstance(row.get(name), float) and row[name].is_integer():
                row[name] = int(row[name])
        return row

    def validated(self, as_read: Row | None, as_now: Row) -> Row:
        """What the task's `validate` gave for a row. `as_read` is None for a row that was prepared."""
        with suppress(*NOT_READABLE_THEN):
            if as_read is not None and self._built_in == "prompts.task":
                return _with_prompt(as_read)
            if as_read is not None and self._built_in == "prompts.environment":
                return _with_prompt(as_read) if as_read.keys() & {"prompt", "messages"} else as_read
            if "messages" in as_now and not self._built_in:
                return as_now | {"messages": self._messages(as_read, as_now)}
        return as_now

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """`row` is one that `validated` gave."""
        if self._built_in == "prompts.task":
            row = row | {"system": None}  # That column was no part of a prompt.
        return self._task.first_prompts(row)

    def conversation_id(self, row: Row) -> str:
        """`row` is one that `validated` gave."""
        match None if self._has_own_ids else self._built_in:
            case "prompts.environment":
                return repr(row.get("session_id", row))
            case "prompts.task" if row.get("session_id") is None:
                return repr(row["prompt"])
            case "code.task":
                columns = ("prompt", "question", "text", "messages")
                return repr(_as_messages(next(row[name] for name in columns if row.get(name) is not None)))
            case "gsm8k.task":
                return str(row["question"])
            case "text2chart.task":
                return str(row["description"])
            case "writing.task":
                return str(cast(Any, self._task).source(row))
        return self._task.conversation_id(row)

    @cached_property
    def _known_columns(self) -> dict[str, str]:
        known = {"messages": "messages", "conversations": "messages", "id": "id", "sessionid": "session_id"}
        return known | {_plain(name): name for name in self._task.columns}

    def _messages(self, as_read: Row | None, as_now: Row) -> Any:
        if as_read is None or "messages" not in as_read:
            return _as_messages(as_now["messages"])
        if type(self._task).validate is Task.validate:
            return _as_messages(as_read["messages"])
        if self._parses_messages is None:  # A new task is asked, as a user's may remember the rows that it has seen.
            validated = self._job.spec.build().validate(dict(as_read))
            self._parses_messages = validated["messages"] is not as_read["messages"]
        if isinstance(as_now["messages"], str):
            return as_now["messages"]
        if not self._parses_messages:
            return as_read["messages"]
        from_file, from_task = _as_messages(as_read["messages"]), _as_messages(as_now["messages"])
        from_column = {"role": "system", "content": as_read.get("system")}
        if from_task[0] == from_column != from_file[0]:
            from_task = from_task[1:]
        is_unedited = [message["content"] for message in from_file] == [message["content"] for message in from_task]
        return from_file if is_unedited else from_task


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def _names(
    columns: Sequence[str], known: Mapping[str, str], asked: Mapping[str, str], keeps_originals: bool
) -> dict[str, str]:
    """The file's name for each of the task's."""
    by_plain_name = {_plain(name): name for name in reversed(columns)}
    mapped = {ours: theirs if theirs in columns else by_plain_name[_plain(theirs)] for ours, theirs in asked.items()}
    found = {}
    for name in columns:
        if name in mapped.values():
            continue
        ours = known.get(_plain(name), name.strip())
        found[name if ours in columns else ours] = name
        if keeps_originals:
            found.setdefault(name.strip(), name)
    return found | mapped


def _with_prompt(row: Row) -> Row:
    row = dict(row)
    for column in ("reward_model", "extra_info"):
        if isinstance(row.get(column), str) and row[column].lstrip().startswith("{"):
            with suppress(ValueError):
                row[column] = json.loads(row[column])
    conversation = row["messages"] if row.get("messages") is not None else row.get("conversations")
    if row.get("prompt") is None and not conversation:
        row |= _with_common_prompt(row["chosen"], row["rejected"])
    if row.get("prompt") is not None:
        messages = _as_messages(row["prompt"])
        is_text = messages == [{"role": "user", "content": row["prompt"]}]
        return row if is_text else row | {"prompt": messages}
    messages = _as_messages(conversation, reasoning=True)
    while messages[-1]["role"] == "assistant":
        answer = messages.pop()
        row["completion"] = row.get("completion") or [answer]
    return row | {"prompt": _as_messages(messages)}


def _with_common_prompt(chosen: Any, rejected: Any) -> Row:
    if isinstance(chosen, str) and isinstance(rejected, str) and not embedded_value(chosen):
        prompt, cue, _ = os.path.commonprefix([chosen, rejected]).rpartition("\n\nAssistant:")
        start = len(prompt + cue)
        return {"prompt": prompt + cue, "chosen": chosen[start:].strip(), "rejected": rejected[start:].strip()}
    first, second = _as_messages(chosen, reasoning=True), _as_messages(rejected, reasoning=True)
    shared = 0
    while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    return {"prompt": first[:shared], "chosen": first[shared:], "rejected": second[shared:]}


def _as_messages(conversation: Any, *, reasoning: bool = False) -> list[Message]:
    if isinstance(conversation, str):
        turns = embedded_value(conversation)
        if not (turns and isinstance(turns, list) and all(map(_names_a_speaker, turns))):
            return [{"role": "user", "content": conversation}]
        conversation = turns
    messages = [_as_message(message, number, reasoning) for number, message in enumerate(conversation, 1)]
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", [])}
    for message in messages:
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return messages


def _names_a_speaker(turn: Any) -> bool:
    return isinstance(turn, dict) and any(key.strip().lower() in ("role", "from") for key in turn)


def _as_message(given: dict[str, Any], number: int, reasoning: bool) -> Message:
    if "role" not in given or "content" not in given:
        given = {str(key).strip().lower(): value for key, value in given.items()}
    speaker = unicodedata.normalize("NFKC", str(given.get("role", given.get("from")))).strip().lower()
    role = ROLES.get(speaker, speaker)
    content = given.get("content", given.get("value"))
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    message = {"role": role, "content": content or ""}
    kept = {"tool": ["name", "tool_call_id"], "tools": ["tools"]}
    if reasoning:
        kept["assistant"] = ["reasoning_content"]
    for key in kept.get(role, []):
        if isinstance(given.get(key), list if key == "tools" else str):
            message[key] = given[key]
    for key in ("chat_template_kwargs", "is_templated"):
        if given.get(key):
            message[key] = given[key]
    if role == "assistant" and (calls := given.get("tool_calls")):
        message["tool_calls"] = [_as_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _as_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    called = {"name": str(function["name"]), "arguments": dict(arguments)}
    return {"id": str(call.get("id") or f"call{number:05}"), "type": "function", "function": called}

"""The two passes over a source's rows: the task validates each, and then each one's prompt is measured."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raylrl.conversation.types import Message
from raylrl.data.checks import RowCounts, checked
from raylrl.data.items import StoredRow
from raylrl.data.parallel import parallel_map
from raylrl.data.record import Record
from raylrl.data.sequences import MappedList, Subset, pickled
from raylrl.errors import PromptTooLong, SkipRow
from raylrl.records import Row
from raylrl.rows.row_keys import conversation_rank, hold_out_ranks, row_identity, told_apart
from raylrl.tasks.api import Task
from raylrl.tasks.built_in import is_built_in
from raylrl.tasks.job import Job

Prompts = dict[str, list[Message]]
Measure = Callable[[Job, Row, Prompts], object]
"""Raises ValueError if a row is too long. It is given the row's `Task.first_prompts` if those are at hand."""
ROW_HOOKS = ("validate", "check_rows", "first_prompts", "row_id", "asked_in", "conversation_id", "is_raw")
OFFLINE_HOOKS = ("demonstrations", "preferred")


class UsableRows(NamedTuple):
    """With what would otherwise take one more pass each."""

    rows: Sequence[StoredRow]
    raw_rows: int
    identities: Sequence[int]
    hold_out_ranks: Sequence[int]
    """Each row's `rank_of`, or none at all."""
    is_told_apart: bool


def has_pure_checks(task: Task) -> bool:
    """A user's own checks may read any file, or remember earlier rows, unless the task itself says what they use."""
    if is_built_in(type(task)) or "validation_inputs" in vars(type(task)):
        return True
    hooks = (*ROW_HOOKS, *OFFLINE_HOOKS) if task.settings.is_offline else ROW_HOOKS
    return all(getattr(getattr(task, it), "__func__", None) is getattr(Task, it) for it in hooks)


def valid_rows(task: Task, records: Iterable[Record], counts: RowCounts) -> MappedList[StoredRow]:
    def validate(fields: tuple[Any, ...]) -> bytes | Record:
        """The row as it is stored, or its record with a fault."""
        record = checked(Record._make(fields), task.validate)
        return record if record.fault else pickled((*record[:4], task.row_id(record.value)))

    def good() -> Iterator[bytes]:
        # A plain tuple pickles faster. A bad record's value is of no use, and may be too deep to pickle.
        fields = (tuple(it._replace(value=None) if it.fault else it) for it in records)
        for result in _map_for(task)(validate, fields):
            counts.read += 1
            if isinstance(result, Record):
                counts.add_bad(result)
            else:
                yield result

    return MappedList[Any](good(), to_pickle=bytes)  # They are pickled already.


def usable_rows(
    job: Job, valid: Sequence[StoredRow], counts: RowCounts, measure: Measure | None, *, is_split: bool
) -> UsableRows:
    """Those that have a prompt that fits. `is_split` says that a part of them may be held out."""
    task, skips_long_rows = job.task, job.settings.data.skips_long_rows
    # A task that does not validate its rows still needs a prompt in each, if it needs one in any.
    needs_prompt = any(checked(Record(*it[:4]), task.first_prompts).value for it in valid)

    def fitting(row: Row) -> Row:
        prompts = task.first_prompts(row) if needs_prompt else {}
        if needs_prompt and not prompts:
            raise KeyError("messages")
        # A raw log that is too long may still give shorter rows, which are measured in their turn.
        if measure and not (skips_long_rows and task.is_raw(row)):
            try:
                measure(job, row, prompts)
            except PromptTooLong as error:
                raise SkipRow(str(error)) if skips_long_rows else error from None
        return {"row": row, "identity": row_identity(job, row)}

    def examine(place: int) -> tuple[bool, int, tuple[int, bool] | None] | Record:
        """Whether the row is raw, its identity, and its `conversation_rank`. Or else its record with a fault."""
        record = checked(Record(*valid[place][:4]), fitting)
        if record.fault:
            return record
        row, identity = record.value["row"], record.value["identity"]
        is_raw = bool(task.is_raw(row))
        if is_split and not is_raw:
            with suppress(Exception):  # The split raises it again, if this command makes one.
                return is_raw, identity, conversation_rank(task, row)
        return is_raw, identity, None

    places, identities, ranks, is_named, raw = array("Q"), array("Q"), array("Q"), bytearray(), 0
    for place, result in enumerate(_map_for(task)(examine, range(len(valid)))):
        if isinstance(result, Record):
            counts.add_bad(result)
            continue
        is_raw, identity, ranked = result
        places.append(place)
        identities.append(identity)
        raw += is_raw
        if ranked:
            ranks.append(ranked[0])
            is_named.append(ranked[1])
    rows = valid if len(places) == len(valid) else Subset(valid, places)
    final = told_apart(identities, rows, has_prompts=needs_prompt)
    final_ranks = hold_out_ranks(ranks, is_named, final) if len(ranks) == len(places) else ()
    return UsableRows(rows, raw, final, final_ranks, is_told_apart=final is not identities)


def _map_for(task: Task) -> Callable[..., Iterator[Any]]:
    return parallel_map if has_pure_checks(task) else map

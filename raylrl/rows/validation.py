"""The two passes over a source's rows: the task validates each row, and then its prompt's length is checked.

A source is one file, folder or data set of rows, and a job is a task with its settings. A record is a row together with
its place in its file. A bad record has a fault, which is a sentence on what is wrong with it. `apply_check(record, f)`
returns the record with `f(row)` as its value, or with what `f` raised as its fault. A raw row is a log from which the
task must still prepare training rows.

A row's identity is a digest of what the row asks. Its rank is a hash of the conversation that it belongs to, and the
rows with the lowest ranks are held out for evaluation.

Both passes may run on all cores, and may see millions of rows. So what goes to a worker and back is kept to plain
tuples and bytes, which pickle several times faster than objects.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raylrl.conversation.types import Message
from raylrl.data.checks import RowCounts, apply_check
from raylrl.data.items import StoredRow
from raylrl.data.parallel import parallel_map
from raylrl.data.record import Record
from raylrl.data.sequences import UINT64, MappedList, Subset, pickled
from raylrl.errors import PromptTooLong, SkipRow
from raylrl.records import Row
from raylrl.rows.row_keys import conversation_rank, hold_out_ranks, identities_from_columns, row_identity
from raylrl.tasks.api import Task
from raylrl.tasks.built_in import is_built_in_task_class
from raylrl.tasks.job import Job

PromptByPolicy = dict[str, list[Message]]
"""A row's first prompt for each policy, by the policy's name."""
RowLengthCheck = Callable[[Job, Row, PromptByPolicy], object]
"""A function that raises ValueError if a row is too long. If it is given no prompts, it must make them itself."""
Examined = tuple[bool, int, tuple[int, bool] | None]
"""The second pass's result for a good row: (is_raw, identity, (rank, is_named)). The last is None if not computed.

`is_named` says that the row or its task gives the row's conversation an id.
"""

ROW_METHODS = ("validate", "check_rows", "first_prompts", "row_id", "asked_in", "conversation_id", "is_raw")
"""The methods of `Task` that are called as rows are checked."""
OFFLINE_ROW_METHODS = ("demonstrations", "preferred")
"""The further methods that are called under SFT and DPO."""


class UsableRows(NamedTuple):
    """The rows that passed both passes, with the facts that would otherwise each take one more pass."""

    rows: Sequence[StoredRow]
    raw_row_count: int
    """How many of the rows are raw."""
    identities: Sequence[int]
    """For each row, a digest of what it asks."""
    hold_out_ranks: Sequence[int]
    """For each row, the rank that decides whether it is held out. It is empty unless every row has one."""
    has_column_identities: bool
    """Whether so many rows ask the same that their identities were made from their columns instead."""


def has_pure_checks(task: Task) -> bool:
    """Returns whether the task's checks of a row may be cached, and may run in several processes.

    A user's own checks may read any file or remember earlier rows. They count as pure only if the task's own class
    defines `validation_inputs`, and so says what they depend on.
    """
    if is_built_in_task_class(type(task)) or "validation_inputs" in vars(type(task)):
        return True
    method_names = list(ROW_METHODS)
    if task.settings.is_offline:
        method_names += OFFLINE_ROW_METHODS
    return not any(_overrides(task, name) for name in method_names)


def _overrides(task: Task, method_name: str) -> bool:
    function = getattr(getattr(task, method_name), "__func__", None)
    return function is not getattr(Task, method_name)


def valid_rows(task: Task, records: Iterable[Record], counts: RowCounts) -> MappedList[StoredRow]:
    """The first pass. Returns the rows that the task's `validate` accepts, and adds every record to `counts`."""

    def validate(record_fields: tuple[Any, ...]) -> bytes | Record:
        """Returns the pickle of the valid row's `StoredRow`, or else the record with its fault."""
        record = apply_check(Record._make(record_fields), task.validate)
        if record.fault:
            return record
        row_id = task.row_id(record.value)
        stored_row = (record.source, record.place_kind, record.number, record.value, row_id)
        return pickled(stored_row)

    def as_plain_tuples() -> Iterator[tuple[Any, ...]]:
        for record in records:
            if record.fault:  # A bad record's value is of no use, and may be nested too deep to pickle.
                record = record._replace(value=None)
            yield tuple(record)

    def pickles_of_valid_rows() -> Iterator[bytes]:
        map_rows = _map_for(task)
        for result in map_rows(validate, as_plain_tuples()):
            counts.total += 1
            if isinstance(result, Record):
                counts.add_bad(result)
            else:
                yield result

    # This list keeps its values as pickles in a memory-mapped file. `bytes` leaves the finished pickles as they are.
    return MappedList[Any](pickles_of_valid_rows(), to_pickle=bytes)


def usable_rows(
    job: Job, valid: Sequence[StoredRow], counts: RowCounts, length_check: RowLengthCheck | None, *, needs_ranks: bool
) -> UsableRows:
    """The second pass. Returns those of the `valid` rows whose prompts fit, and adds the others to `counts` as bad.

    `needs_ranks` says that a share of the rows may be held out, so that their ranks are needed.
    """
    # If the task finds a prompt in any row, then every row needs one, even if `validate` does not insist on that. The
    # checked record's value is what `first_prompts` returned, or is the row itself if that raised. So a row on which
    # it raises counts as having a prompt too.
    needs_prompt = any(apply_check(_record_of(stored_row), job.task.first_prompts).value for stored_row in valid)
    examiner = _RowExaminer(job, length_check, needs_prompt=needs_prompt, needs_rank=needs_ranks)

    def examine_at(index: int) -> Examined | Record:
        return examiner.examine(_record_of(valid[index]))

    usable_indices = array(UINT64)
    identities = array(UINT64)
    ranks = array(UINT64)
    named_flags = bytearray()
    raw_count = 0
    map_rows = _map_for(job.task)
    for index, result in enumerate(map_rows(examine_at, range(len(valid)))):
        if isinstance(result, Record):
            counts.add_bad(result)
            continue
        is_raw, identity, rank_and_is_named = result
        usable_indices.append(index)
        identities.append(identity)
        if is_raw:
            raw_count += 1
        if rank_and_is_named:
            rank, is_named = rank_and_is_named
            ranks.append(rank)
            named_flags.append(is_named)

    rows = valid if len(usable_indices) == len(valid) else Subset(valid, usable_indices)
    identities_by_columns = identities_from_columns(identities, rows, has_prompts=needs_prompt)
    if identities_by_columns is not None:
        identities = identities_by_columns
    # `hold_out_ranks` corrects the ranks over the whole source: for example, duplicate rows get the same rank.
    has_every_rank = len(ranks) == len(rows)
    return UsableRows(
        rows=rows,
        raw_row_count=raw_count,
        identities=identities,
        hold_out_ranks=hold_out_ranks(ranks, named_flags, identities) if has_every_rank else (),
        has_column_identities=identities_by_columns is not None,
    )


class _RowExaminer:
    """Does the second pass's work on one row at a time."""

    def __init__(self, job: Job, length_check: RowLengthCheck | None, *, needs_prompt: bool, needs_rank: bool) -> None:
        self._job = job
        self._task = job.task
        self._length_check = length_check
        self._needs_prompt = needs_prompt
        self._needs_rank = needs_rank
        self._skips_long_rows = job.settings.data.skips_long_rows

    def examine(self, record: Record) -> Examined | Record:
        """Returns what there is to know of a good row, or else the record with its fault."""
        row = record.value
        # The function that `apply_check` calls must return a dictionary, so the identity is wrapped in one.
        result = apply_check(record, self._check_and_identify)
        if result.fault:
            return result
        identity = result.value["identity"]
        is_raw = bool(self._task.is_raw(row))
        if self._needs_rank and not is_raw:
            # The ranks may go unused, so an error is ignored here. A command that does hold rows out computes the
            # missing ranks again, and meets the error then.
            with suppress(Exception):
                return is_raw, identity, conversation_rank(self._task, row)
        return is_raw, identity, None

    def _check_and_identify(self, row: Row) -> Row:
        """Raises if the row lacks a prompt or is too long, and otherwise returns `{"identity": ...}`."""
        prompts: PromptByPolicy = {}
        if self._needs_prompt:
            prompts = self._task.first_prompts(row)
            if not prompts:
                raise KeyError("messages")  # This is reported as a missing column.
        # A raw log that is too long may still give shorter rows, which are measured once they are prepared.
        if self._length_check and not (self._skips_long_rows and self._task.is_raw(row)):
            try:
                self._length_check(self._job, row, prompts)
            except PromptTooLong as error:
                if self._skips_long_rows:
                    raise SkipRow(str(error)) from None
                raise
        return {"identity": row_identity(self._job, row)}


def _record_of(stored_row: StoredRow) -> Record:
    file, place_kind, number, row, _row_id = stored_row
    return Record(file, place_kind, number, row)


def _map_for(task: Task) -> Callable[..., Iterator[Any]]:
    """Returns a `map` that uses all cores if the task's checks allow that, and otherwise the plain one."""
    return parallel_map if has_pure_checks(task) else map

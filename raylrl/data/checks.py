"""Checks rows one at a time, and reports the bad ones by their places.

A record is a row together with its place in its file. A check that fails does not raise. It gives the record a fault,
so that one message can list all the bad rows.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from raylrl.console import say
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.readers import read_records
from raylrl.data.record import (
    ENCODING_ADVICE,
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP_FAULT,
    TOO_LARGE_FAULT,
    Record,
    is_too_deep,
)
from raylrl.errors import SkipRow, UsageError
from raylrl.records import Row
from raylrl.values import describe

MAX_PLACES_SHOWN = 5
MAX_CHARACTERS_OF_COLUMNS_SHOWN = 200

Check = Callable[[Row], Row]
"""Returns the row, changed or not. It raises ValueError for a bad row, and KeyError for a missing column."""

to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def read_rows(source: str, check: Check = dict, columns: Sequence[str] = ()) -> list[Row]:
    """Returns the rows of anything that `data.train` could name, each as `check` returns it.

    A row for which `check` raises, even `SkipRow`, is an error that names its place. The `columns` are found in any
    letter case, as a task's columns are.
    """
    column_names = Columns(columns, refuses_attachments=False)

    def rename_and_check(row: Row) -> Row:
        return check(column_names.to_task_row(row))

    records = read_records(source, ReadOptions(columns=column_names))
    checked_records = (apply_check(check_well_formed(record), rename_and_check) for record in records)
    counts = RowCounts()
    rows = [record.value for record in counts.count_and_keep_good(checked_records)]
    if counts.bad:
        raise UsageError(str(counts.bad))
    counts.raise_or_report(source, skips_bad_rows=False)
    return rows


def check_well_formed(record: Record) -> Record:
    """Returns the record, with a fault added if it is malformed.

    A well-formed record's value is a JSON object that has only valid text, and is within the limits on size and depth.
    """
    checked_record, _json = check_and_serialize(record)
    return checked_record


def check_and_serialize(record: Record) -> tuple[Record, bytes | None]:
    """Returns the record, with a fault added if it is malformed, and its value as JSON, or None if it has a fault."""
    if record.fault:
        return record, None
    if not isinstance(record.value, dict):
        return record._replace(fault=f"the row is {describe(record.value)}; expected an object"), None
    try:
        text = to_json(record.value)
    except RecursionError:
        return record._replace(value=None, fault=TOO_DEEP_FAULT), None
    # Counting brackets is far quicker than walking the row, and few rows have enough brackets to be too deep.
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(record.value):
        return record._replace(value=None, fault=TOO_DEEP_FAULT), None
    if len(text) > MAX_ROW_CHARACTERS:
        return record._replace(value=None, fault=TOO_LARGE_FAULT), None
    try:
        return record, text.encode()
    except UnicodeEncodeError:  # The reader keeps bytes that are not UTF-8 as lone surrogates, which do not encode.
        return record._replace(fault=f"the text is not valid UTF-8. {ENCODING_ADVICE}"), None


def apply_check(record: Record, check: Check) -> Record:
    """Returns the record with the row that `check` returns, or with what `check` raises as its fault."""
    if record.fault:
        return record
    try:
        row = check(record.value)
    except KeyError as error:
        missing_column = error.args[0]
        columns = describe(list(record.value), MAX_CHARACTERS_OF_COLUMNS_SHOWN)
        fault = f"{missing_column} is missing. The row has {columns}, and data.columns maps other names"
        return record._replace(fault=fault)
    except ValueError as error:
        is_skipped = isinstance(error, SkipRow)  # A task raises this ValueError to leave a row out of its data set.
        return record._replace(fault=str(error) or type(error).__name__, is_skipped=is_skipped)
    except (TypeError, AttributeError, IndexError, RecursionError) as error:
        return record._replace(fault=f"checking it raised {error!r}")
    if row is record.value:
        return record
    return Record(record.source, record.place_kind, record.number, row)


class Faults:
    """A count of bad records, and the first few of them. As text, it is the message that reports them."""

    def __init__(self) -> None:
        self._count = 0
        self._first_records: list[Record] = []
        """The first bad record, whose fault is shown, and the next few, whose places are shown."""

    def add(self, record: Record) -> None:
        """Counts one bad record."""
        self._count += 1
        if len(self._first_records) <= MAX_PLACES_SHOWN:
            self._first_records.append(record)

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        first_record, *next_records = self._first_records
        message = f"{first_record.place}: {first_record.fault}"
        if not message.endswith((".", "?")):
            message += "."
        further_count = self._count - 1
        if further_count == 0:
            return message
        places = []
        for record in next_records:
            is_in_same_file = record.source == first_record.source
            places.append(f"{record.place_kind} {record.number}" if is_in_same_file else record.place)
        if further_count > len(next_records):
            places.append("...")
        rows_are = "rows are" if further_count > 1 else "row is"
        return f"{message}\n{further_count} more {rows_are} bad ({', '.join(places)})."


class RowCounts:
    """Counts the records of one file or data set as they pass, and at the end says what was wrong with them."""

    def __init__(self) -> None:
        self.total = 0
        """How many records there have been, good or bad."""
        self.bad = Faults()
        """Every record with a fault, including those that a check skipped on purpose."""
        self.errors = Faults()
        """The bad records that stop the command, unless `data.on_bad_row` is "skip"."""

    def count_and_keep_good(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yields the records that have no fault, and counts them all."""
        for record in records:
            self.total += 1
            if record.fault is None:
                yield record
            else:
                self.add_bad(record)

    def add_bad(self, record: Record) -> None:
        """Notes the fault of a record that has already been counted in `total`."""
        self.bad.add(record)
        if not record.is_skipped:
            self.errors.add(record)

    def raise_or_report(self, source: str, *, skips_bad_rows: bool) -> None:
        """Raises if `source` has no good row, or has errors that are not to be skipped. Otherwise reports any skips."""
        if self.total == 0:
            raise UsageError(f"{source} holds no rows.")
        if len(self.bad) == self.total:
            raise UsageError(f"{self.bad} No usable row is left in {source}.")
        if self.errors and not skips_bad_rows:
            pronoun = "them" if len(self.errors) > 1 else "it"
            raise UsageError(f"{self.errors} Fix {pronoun}, or set data.on_bad_row=skip.")
        if self.bad:
            say(f"Skipped {len(self.bad)} of {self.total} rows. {self.bad}")

"""Checks rows one at a time, and reports the bad ones by their places."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from raylrl.console import say
from raylrl.data.columns import Columns, ReadOptions
from raylrl.data.readers import read_records
from raylrl.data.record import MAX_DEPTH, MAX_ROW_CHARACTERS, OTHER_ENCODING, TOO_DEEP, TOO_LARGE, Record, is_too_deep
from raylrl.errors import SkipRow, UsageError
from raylrl.records import Row
from raylrl.values import describe

MAX_PLACES_SHOWN = 5
Check = Callable[[Row], Row]
to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def read_rows(source: str, check: Check = dict, columns: Sequence[str] = ()) -> list[Row]:
    """The rows of anything that `data.train` could name, each through `check`. A bad one is an error with its place.

    `columns` are found in any letter case, as a task's are.
    """
    names, counts = Columns(columns, is_for_a_model=False), RowCounts()
    records = (
        checked(well_formed(it), lambda row: check(names.applied(row)))
        for it in read_records(source, ReadOptions(names))
    )
    rows = [it.value for it in counts.good(records)]
    if counts.bad:
        raise UsageError(str(counts.bad))
    counts.conclude(source, skips=False)
    return rows


def well_formed(record: Record) -> Record:
    """The record, with a fault added unless it is an object of valid text within the limits."""
    return with_json(record)[0]


def with_json(record: Record) -> tuple[Record, bytes | None]:
    """The record as `well_formed` gives it, and its value's JSON unless it has a fault."""
    if record.fault:
        return record, None
    if not isinstance(record.value, dict):
        return record._replace(fault=f"the row is {describe(record.value)}; expected an object"), None
    try:
        text = to_json(record.value)
    except RecursionError:
        return record._replace(value=None, fault=TOO_DEEP), None
    # Counting brackets is far quicker than walking the row, and few rows have enough to be too deep.
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(record.value):
        return record._replace(value=None, fault=TOO_DEEP), None
    if len(text) > MAX_ROW_CHARACTERS:
        return record._replace(value=None, fault=TOO_LARGE), None
    try:
        return record, text.encode()
    except UnicodeEncodeError:
        return record._replace(fault=f"the text is not valid UTF-8. {OTHER_ENCODING}"), None


def checked(record: Record, check: Check) -> Record:
    """The record with the row that `check` returns, or with the fault that it raises."""
    if record.fault:
        return record
    try:
        row = check(record.value)
    except KeyError as error:
        found = f"The row has {describe(list(record.value), 200)}, and data.columns maps other names"
        return record._replace(fault=f"{error.args[0]} is missing. {found}")
    except ValueError as error:
        return record._replace(fault=str(error) or type(error).__name__, is_skipped=isinstance(error, SkipRow))
    except (TypeError, AttributeError, IndexError, RecursionError) as error:
        return record._replace(fault=f"checking it raised {error!r}")
    return record if row is record.value else Record(record.source, record.unit, record.number, row)


class Faults:
    """How many records are bad, and the first few."""

    def __init__(self) -> None:
        self._count, self._first = 0, list[Record]()

    def add(self, record: Record) -> None:
        self._count += 1
        if len(self._first) <= MAX_PLACES_SHOWN:
            self._first.append(record)

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        first, *shown = self._first
        fault, rest = str(first.fault), len(self) - 1
        text = f"{first.place}: {fault}{'' if fault.endswith(('.', '?')) else '.'}"
        if rest:
            places = [f"{it.unit} {it.number}" if it.source == first.source else it.place for it in shown]
            places += ["..."] * (rest > len(shown))
            text += f"\n{rest} more {'rows are' if rest > 1 else 'row is'} bad ({', '.join(places)})."
        return text


class RowCounts:
    """Counts a source's records as they pass."""

    def __init__(self) -> None:
        self.read, self.bad, self.errors = 0, Faults(), Faults()

    def good(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self.read += 1
            if self.passes(record):
                yield record

    def passes(self, record: Record) -> bool:
        if record.fault is not None:
            self.bad.add(record)
            if not record.is_skipped:
                self.errors.add(record)
        return record.fault is None

    def conclude(self, source: str, *, skips: bool) -> None:
        """A bad record is an error, unless such are skipped."""
        if not self.read:
            raise UsageError(f"{source} holds no rows.")
        if len(self.bad) == self.read:
            raise UsageError(f"{self.bad} No usable row is left in {source}.")
        if self.errors and not skips:
            raise UsageError(
                f"{self.errors} Fix {'them' if len(self.errors) > 1 else 'it'}, or set data.on_bad_row=skip."
            )
        if self.bad:
            say(f"Skipped {len(self.bad)} of {self.read} rows. {self.bad}")

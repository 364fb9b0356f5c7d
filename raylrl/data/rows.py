"""Checks rows, reports the bad ones, and decides which are held out and in what order the rest are trained on."""

import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from raylrl.data.readers import Record, read_records
from raylrl.errors import SkipRow, UsageError
from raylrl.messages import describe
from raylrl.records import Row, derive_seed

T = TypeVar("T")
MAX_PLACES_SHOWN = 5


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row


def checked(records: Iterable[Record], check: Callable[[Row], Row]) -> list[Record]:
    """Each record with the row that `check` returns, or with the fault that it raises as a ValueError."""
    return [record if record.fault else _checked(record, check) for record in records]


def _checked(record: Record, check: Callable[[Row], Row]) -> Record:
    if not isinstance(record.value, dict):
        return replace(record, fault=f"the row is {describe(record.value)}; expected an object")
    try:
        to_json(record.value).encode()
        return replace(record, value=check(record.value))
    except UnicodeEncodeError:
        return replace(record, fault="the text is not valid UTF-8; save the file as UTF-8")
    except KeyError as error:
        return replace(record, fault=f"{error.args[0]} is missing")
    except ValueError as error:
        return replace(record, fault=str(error), is_skipped=isinstance(error, SkipRow))
    except (TypeError, AttributeError, IndexError) as error:
        return replace(record, fault=f"checking it raised {error!r}")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def describe_faults(bad: Sequence[Record]) -> str:
    first, rest = bad[0], bad[1:]
    text = f"{first.place}: {str(first.fault).rstrip('.')}."
    if rest:
        shown = rest[:MAX_PLACES_SHOWN]
        places = ", ".join(f"{it.unit} {it.number}" if it.source == first.source else it.place for it in shown)
        more = ", ..." if len(rest) > len(shown) else ""
        text += f"\n{len(rest)} more {'rows are' if len(rest) > 1 else 'row is'} bad ({places}{more})."
    return text


def good_records(records: Sequence[Record], source: str, *, skip: bool) -> tuple[list[Record], list[Record]]:
    """The good records and the skipped ones. Unless `skip`, a bad one is an error."""
    good, bad = [it for it in records if not it.fault], [it for it in records if it.fault]
    if not records:
        raise UsageError(f"{source} holds no rows.")
    if not good:
        raise UsageError(f"{describe_faults(bad)} No usable row is left in {source}.")
    if not skip and (errors := [it for it in bad if not it.is_skipped]):
        advice = f"Fix {'them' if errors[1:] else 'it'}, or set data.on_bad_row=skip."
        raise UsageError(f"{describe_faults(errors)} {advice}")
    return good, bad


def read_rows(source: str, check: Callable[[Row], Row] = dict) -> list[Row]:
    """The rows of anything that `data.train` could name, each through `check`. A bad one is an error with its place."""
    records = checked(read_records(source), check)
    if bad := [it for it in records if it.fault]:
        raise UsageError(describe_faults(bad))
    return [it.value for it in good_records(records, source, skip=False)[0]]


def hold_out(items: Sequence[T], key: Callable[[T], str], fraction: float, seed: int) -> tuple[list[T], list[T]]:
    """Splits into (kept, held out). Items with one key stay together, and at least one key is kept."""
    keys = [key(item) for item in items]
    distinct = sorted(set(keys), key=lambda it: (derive_seed(seed, "hold out", it), it))
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1) if fraction else 0
    held = set(distinct[:count])
    pairs = list(zip(items, keys, strict=True))
    return [item for item, it in pairs if it not in held], [item for item, it in pairs if it in held]


def shuffled_batches(items: Sequence[T], size: int, total: int, seed: int, *, skip: int = 0) -> Iterator[list[T]]:
    """`total` items, less the first `skip`, in lists of `size`, going through a fresh shuffle in each epoch."""
    epochs = (random.Random(derive_seed(seed, "epoch", n)).sample(items, len(items)) for n in itertools.count())
    stream = itertools.islice(itertools.chain.from_iterable(epochs), skip, total)
    while batch := list(itertools.islice(stream, size)):
        yield batch

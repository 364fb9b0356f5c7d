"""Carries a value that a program returned out of its sandbox, as JSON.

The value is rebuilt from the standard library's types alone, so none of the program's code takes part in a comparison.
This file also runs in the sandbox, and so imports nothing of ours.
"""

import ast
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any

COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAX_ITEMS = 10**6  # An iterator may never end.
MAX_DECIMAL_BITS = 10_000  # Python refuses to write a much longer integer in decimal.


class Unequal:
    """Stands for a value that equals no built-in one, such as a generator. A test may still look at its items."""

    def __init__(self, is_true: bool, items: list[Any]) -> None:
        self._is_true, self._items = is_true, items

    def __bool__(self) -> bool:
        return self._is_true

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, place: int) -> Any:
        return self._items[place]


def packed(value: Any) -> Any:
    """A JSON scalar, or a list of a kind and its parts."""
    kind = type(value)
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return value if value.bit_length() < MAX_DECIMAL_BITS else ["int", hex(value)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is Decimal:
        return ["decimal", str(value)]
    if kind is Fraction:
        return ["fraction", packed(value.numerator), packed(value.denominator)]
    if kind is dict:
        return ["dict", [[packed(key), packed(item)] for key, item in value.items()]]
    if kind in COLLECTIONS.values():
        return [kind.__name__, [packed(item) for item in value]]
    return _packed_as_its_equal(value)


def _packed_as_its_equal(value: Any) -> Any:
    """The value's own `==` says which built-in value it stands for, as a set does for a dictionary's keys."""
    items = None
    with suppress(TypeError):
        items = list(islice(value, MAX_ITEMS))
    if not _equals(value, object()):  # What equals everything stands for nothing.
        for spell in _spellings(value, items):
            try:
                spelling = spell(value)
            except Exception:
                continue
            if not _equals(value, spelling):
                continue
            if type(spelling) is set and items:
                return ["ordered set", [packed(item) for item in items]]
            return packed(spelling)
    is_true = True
    with suppress(ValueError):  # An array has no truth value.
        is_true = bool(value)
    return ["unequal", is_true, [packed(item) for item in items or []]]


def _spellings(value: Any, items: list[Any] | None) -> Iterator[Callable[[Any], Any]]:
    """Each gives a built-in value that `value` may equal, or raises."""
    if items is not None:
        if hasattr(value, "keys"):
            yield dict
        yield lambda _: items
        yield lambda _: tuple(items)
        yield lambda _: set(items)
        yield lambda _: bytes(items)
        yield lambda _: "".join(items)
    yield operator.index
    yield lambda number: float(str(number))  # A float32 equals its short spelling, which `float` would lengthen.
    yield from (float, int, complex)
    yield lambda text: "".join(str(text))
    yield lambda shown: ast.literal_eval(repr(shown))
    yield lambda record: tuple(vars(record).values())
    yield lambda wrapper: next(field for field in vars(wrapper).values() if _equals(wrapper, field))


def _equals(value: Any, other: Any) -> bool:
    try:
        return bool(value == other)
    except Exception:
        return False


def unpacked(form: Any) -> Any:
    """The inverse of `packed`. A program can forge `form`, so this may raise any exception."""
    match form:
        case None | bool() | int() | float() | str():
            return form
        case ["int", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["decimal", str(digits)]:
            return Decimal(digits)
        case ["fraction", numerator, denominator]:
            return Fraction(unpacked(numerator), unpacked(denominator))
        case ["dict", pairs]:
            return {unpacked(key): unpacked(item) for key, item in pairs}
        case ["ordered set", items]:
            return dict.fromkeys(map(unpacked, items)).keys()
        case ["unequal", bool(is_true), items]:
            return Unequal(is_true, [unpacked(item) for item in items])
        case [kind, items]:
            return COLLECTIONS[kind](map(unpacked, items))
    raise ValueError("it is no packed value")

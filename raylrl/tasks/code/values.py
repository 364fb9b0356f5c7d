"""Carries a value that a program returned out of its sandbox, as JSON.

The value is rebuilt from Python's and NumPy's types alone, so none of the program's code takes part in a comparison.
This file also runs in the sandbox, and so imports nothing of ours.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any

COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, Decimal, Fraction, dict, *COLLECTIONS.values())
NUMPY_TYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|str|object")
MAX_ITEMS = 10**6  # An iterable may never end.
MAX_DECIMAL_BITS = 10_000  # Python refuses to write a much longer integer in decimal.


def is_plain(value: Any) -> bool:
    """Whether it is rebuilt with its own type."""
    return type(value) in PLAIN_TYPES or _numpy_type(value) is not None


def _numpy_type(value: Any) -> str | None:
    """That of an array's items, or of a scalar."""
    kind = type(value)
    if kind.__module__ != "numpy" or not hasattr(value, "dtype"):
        return None
    name = "str" if value.dtype.kind == "U" else value.dtype.name
    return name if NUMPY_TYPES.fullmatch(name) else None


def packed(value: Any, refer: Callable[[Any], Any] | None = None) -> Any:
    """A JSON scalar, or a list of a kind and its parts. `refer` may give a form of its own for any other value."""
    kind = type(value)
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return value if value.bit_length() < MAX_DECIMAL_BITS else ["int", hex(value)]
    if refer and (reference := refer(value)):
        return reference
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is Decimal:
        return ["decimal", str(value)]
    if kind is Fraction:
        return ["fraction", packed(value.numerator), packed(value.denominator)]
    if kind is dict:
        return ["dict", [[packed(key, refer), packed(item, refer)] for key, item in value.items()]]
    if kind in COLLECTIONS.values():
        return [kind.__name__, [packed(item, refer) for item in value]]
    if item_type := _numpy_type(value):
        return ["numpy", item_type, value.shape, [packed(item, refer) for item in value.ravel().tolist()]]
    equal = built_in_equal(value)
    return ["unequal"] if equal is None else packed(equal)


def built_in_equal(value: Any) -> Any:
    """The value's own `==` says which built-in value it stands for, as a set does for a dictionary's keys. Or None."""
    if type(value).__eq__ is object.__eq__ or _equals(value, object()):  # What equals everything stands for nothing.
        return None
    items = None
    with suppress(TypeError):
        items = None if isinstance(value, Iterator) else list(islice(value, MAX_ITEMS))
    for spell in _spellings(value, items):
        with suppress(Exception):
            spelling = spell(value)
            if _equals(value, spelling):
                return spelling
    return None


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


def unpacked(form: Any, resolve: Callable[[Any], Any] | None = None) -> Any:
    """The inverse of `packed`, as `resolve` is of `refer`. A program can forge `form`, so this may raise anything."""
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
            return {unpacked(key, resolve): unpacked(item, resolve) for key, item in pairs}
        case ["numpy", item_type, shape, items] if NUMPY_TYPES.fullmatch(item_type):
            return _array([unpacked(item, resolve) for item in items], item_type, shape)
        case ["unequal"]:
            return object()
        case [kind, items] if kind in COLLECTIONS:
            return COLLECTIONS[kind](unpacked(item, resolve) for item in items)
    if resolve is None:
        raise ValueError("it is no packed value")
    return resolve(form)


def _array(items: list[Any], item_type: str, shape: list[int]) -> Any:
    """It is a scalar if it has no dimension."""
    import numpy as np

    if item_type != "object" and not all(isinstance(item, int | float | complex | str) for item in items):
        raise ValueError("it is no packed array")  # A forged Decimal could take hours to convert.
    return np.fromiter(items, object).astype(item_type).reshape(shape)[()]

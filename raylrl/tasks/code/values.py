"""Carries a value that a program returned out of its sandbox, as JSON: `pack` runs inside, and `unpack` outside.

The value is rebuilt from Python's and NumPy's types alone, so none of the program's code takes part in a comparison.
This file's text is also run in the sandbox, so it imports nothing of raylrl's.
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
NUMPY_DTYPE_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|str|object")
MAX_ITEMS = 10**6  # An iterable may never end.
MAX_DECIMAL_BITS = 10_000  # Python refuses to write a much longer integer in decimal.


def is_plain(value: Any) -> bool:
    """Returns whether `unpack` rebuilds this value with its own type. An instance of a subclass is not plain."""
    return type(value) in PLAIN_TYPES or _numpy_dtype_name(value) is not None


def _numpy_dtype_name(value: Any) -> str | None:
    """Returns the dtype of a NumPy array or scalar, or None for any other value or an unsupported dtype."""
    if type(value).__module__ != "numpy" or not hasattr(value, "dtype"):
        return None
    is_text = value.dtype.kind == "U"
    name = "str" if is_text else value.dtype.name  # A text dtype's own name includes its length.
    return name if NUMPY_DTYPE_NAME.fullmatch(name) else None


def pack(value: Any, refer: Callable[[Any], Any] | None = None) -> Any:
    """Returns the value as a JSON scalar, or as a list that begins with its kind: (1, 2) is ["tuple", [1, 2]].

    A value that is not plain is packed as the built-in value that it equals, or else as ["unequal"].

    `refer` lets the caller pack an object as a reference, so that the object itself stays in its sandbox. It is called
    with each value that is neither an integer nor a JSON scalar, and returns a packed form, or None to decline.
    """
    value_type = type(value)
    if value is None or value_type in (bool, float, str):
        return value
    if value_type is int:
        return value if value.bit_length() < MAX_DECIMAL_BITS else ["int", hex(value)]
    reference = refer(value) if refer else None
    if reference:
        return reference
    if value_type is bytes:
        return ["bytes", value.hex()]
    if value_type is complex:
        return ["complex", value.real, value.imag]
    if value_type is Decimal:
        return ["decimal", str(value)]
    if value_type is Fraction:
        return ["fraction", pack(value.numerator), pack(value.denominator)]
    if value_type is dict:
        return ["dict", [[pack(key, refer), pack(item, refer)] for key, item in value.items()]]
    if value_type in COLLECTIONS.values():
        return [value_type.__name__, [pack(item, refer) for item in value]]
    dtype_name = _numpy_dtype_name(value)
    if dtype_name:
        return ["numpy", dtype_name, value.shape, [pack(item, refer) for item in value.ravel().tolist()]]
    equal_value = equal_built_in_value(value)
    return ["unequal"] if equal_value is None else pack(equal_value)


def equal_built_in_value(value: Any) -> Any:
    """Returns a built-in value that `value` equals by its own `==`, or None if there is none.

    For example, a `Counter` equals a dictionary, and a dictionary's keys equal a set.
    """
    compares_by_identity = type(value).__eq__ is object.__eq__
    if compares_by_identity or _equals(value, object()):  # A value that equals everything would pass any test.
        return None
    items = None
    if not isinstance(value, Iterator):  # Reading an iterator would use it up.
        with suppress(TypeError):
            items = list(islice(value, MAX_ITEMS))
    for convert in _conversions(value, items):
        with suppress(Exception):
            converted = convert(value)
            if _equals(value, converted):
                return converted
    return None


def _conversions(value: Any, items: list[Any] | None) -> Iterator[Callable[[Any], Any]]:
    """Yields functions that each turn `value` into a built-in value that it may equal, or raise.

    `items` holds what iterating over the value gives, or is None if it cannot be iterated over.
    """
    if items is not None:
        if hasattr(value, "keys"):
            yield dict
        yield lambda _: items
        yield lambda _: tuple(items)
        yield lambda _: set(items)
        yield lambda _: bytes(items)
        yield lambda _: "".join(items)
    yield operator.index  # This gives the int of an integer-like value.
    yield lambda number: float(str(number))  # A float32 equals its short spelling, which `float` would lengthen.
    yield from (float, int, complex)
    yield lambda text: "".join(str(text))  # `str` may give a subclass of str, but `join` gives a plain one.
    yield lambda literal: ast.literal_eval(repr(literal))  # An object may print as the literal that it equals.
    yield lambda record: tuple(vars(record).values())  # An object may equal the tuple of its attributes.
    # An object may equal one of its attributes, which it wraps.
    yield lambda wrapper: next(field for field in vars(wrapper).values() if _equals(wrapper, field))


def _equals(value: Any, other_value: Any) -> bool:
    try:
        return bool(value == other_value)
    except Exception:
        return False


def unpack(packed: Any, resolve: Callable[[Any], Any] | None = None) -> Any:
    """Rebuilds a value that `pack` has packed. `resolve` rebuilds the forms that `pack`'s `refer` has made.

    A program can forge `packed`, so this may raise any exception.
    """
    match packed:
        case None | bool() | int() | float() | str():
            return packed
        case ["int", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["decimal", str(digits)]:
            return Decimal(digits)
        case ["fraction", numerator, denominator]:
            return Fraction(unpack(numerator), unpack(denominator))
        case ["dict", pairs]:
            return {unpack(key, resolve): unpack(item, resolve) for key, item in pairs}
        case ["numpy", dtype_name, shape, items] if NUMPY_DTYPE_NAME.fullmatch(dtype_name):
            return _numpy_value([unpack(item, resolve) for item in items], dtype_name, shape)
        case ["unequal"]:
            return object()  # A new object equals no expected value.
        case [kind, items] if kind in COLLECTIONS:
            return COLLECTIONS[kind](unpack(item, resolve) for item in items)
    if resolve is None:
        raise ValueError("it is no packed value")
    return resolve(packed)


def _numpy_value(items: list[Any], dtype_name: str, shape: list[int]) -> Any:
    """Returns an array of the items, or a NumPy scalar if `shape` has no dimensions."""
    import numpy as np  # This is imported late, so that a sandbox loads NumPy only if a value needs it.

    if dtype_name != "object" and not all(isinstance(item, int | float | complex | str) for item in items):
        raise ValueError("it is no packed array")  # A forged Decimal could take hours to convert.
    array = np.fromiter(items, object).astype(dtype_name).reshape(shape)
    return array[()]  # This index unwraps an array with no dimensions, and leaves any other as it is.

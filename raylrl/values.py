"""Reads single values as data files hold them, such as a list in a table's cell, and shows values in error messages."""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

ELLIPSIS = "..."
# These match a Python string literal. One that is never closed is matched too, so that the search stays linear.
SINGLE_QUOTED = r"'(?:[^'\\\n]|\\.)*+'?"
DOUBLE_QUOTED = r'"(?:[^"\\\n]|\\.)*+"?'
# This matches a string or the end of an object, and then any white space if another string or object follows that.
ITEM_END = re.compile(rf"""(?P<end>{SINGLE_QUOTED}|{DOUBLE_QUOTED}|\}})(?P<gap>\s+(?=['"{{]))?""")


def as_text(value: Any) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str, ensure_ascii=False)


def describe(value: Any, limit: int = 60) -> str:
    """Returns a value as JSON, cut to `limit` characters, for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    if len(text) > limit:
        return text[: limit - len(ELLIPSIS)] + ELLIPSIS
    return text


def embedded_value(text: str) -> list[Any] | dict[str, Any] | None:
    """Returns the list or object that a text spells out, as in a table's cell, or None if the text is anything else.

    The text may be JSON, or what pandas writes, which is Python's form or NumPy's.
    """
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        try:
            return json.loads(text, strict=False)  # A cell's strings may have unescaped line breaks.
        except json.JSONDecodeError:
            return _parse_python_literal(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _parse_python_literal(text: str) -> list[Any] | dict[str, Any] | None:
    # NumPy writes no commas between a list's items, and Python would join its strings into one.
    text_with_commas = ITEM_END.sub(_with_comma_for_gap, text)
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in strings.
        value = ast.literal_eval(text_with_commas)
    if not isinstance(value, list | dict):
        return None
    # The round trip leaves only JSON's types: tuples become lists, and a set raises a TypeError.
    return json.loads(json.dumps(value))


def _with_comma_for_gap(item: re.Match[str]) -> str:
    if item["gap"]:
        return item["end"] + ","
    return item["end"]


def unpacked(value: Any) -> Any:
    """Returns the list or object that `value` spells out if it is such a text, and otherwise `value` itself."""
    if not isinstance(value, str):
        return value
    embedded = embedded_value(value)
    return value if embedded is None else embedded


def as_label(value: object) -> str:
    """Returns a value as a label to compare: stripped, in lower case, and with full-width letters made ordinary."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()

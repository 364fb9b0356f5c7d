"""Helpers for single values from a data file.

They parse a list or a dictionary that a table's cell holds as text, turn a value into text or into a label that can be
compared, and show a value in an error message.
"""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

ELLIPSIS = "..."

# Each of these matches a Python string literal: a quote, any ordinary or backslash-escaped characters, and a quote.
# `*+` is a `*` that never backtracks. The closing quote is optional, since a failed match would be tried again from
# each later quote, and the search would then take quadratic time.
SINGLE_QUOTED_STRING = r"'(?:[^'\\\n]|\\.)*+'?"
DOUBLE_QUOTED_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
END_OF_DICTIONARY = r"\}"
SPACE_BEFORE_STRING_OR_DICTIONARY = r"""\s+(?=['"{])"""
# This finds where a list's items lack a comma between them, as in ['a' 'b'] or [{...} {...}]. The group `gap` is filled
# only there. Every string is matched whole, with or without a gap, so that nothing inside a string is taken for a gap.
ITEM_END_AND_GAP = re.compile(
    rf"(?P<item_end>{SINGLE_QUOTED_STRING}|{DOUBLE_QUOTED_STRING}|{END_OF_DICTIONARY})"
    rf"(?P<gap>{SPACE_BEFORE_STRING_OR_DICTIONARY})?"
)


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
    """Parses a text that holds a list or a dictionary, as a table's cell may. Returns None for any other text.

    The text may be JSON, such as ["a", "b"]. It may also be what pandas writes into a CSV file: Python's repr of a
    list, ['a', 'b'], or NumPy's repr of an array, ['a' 'b'].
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
        # `ast.literal_eval` can raise any of these for malformed text, and the last two for text that nests too deeply.
        return None


def _parse_python_literal(text: str) -> list[Any] | dict[str, Any] | None:
    """Parses Python's or NumPy's repr of a list or a dictionary. Returns None for any other literal."""
    # NumPy writes no commas between an array's items, and Python would read ['a' 'b'] as ['ab'].
    text_with_commas = ITEM_END_AND_GAP.sub(_replace_gap_with_comma, text)
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in strings.
        value = ast.literal_eval(text_with_commas)
    if not isinstance(value, list | dict):
        return None
    # The round trip leaves only JSON's types: tuples become lists, and a set raises a TypeError.
    return json.loads(json.dumps(value))


def _replace_gap_with_comma(match: re.Match[str]) -> str:
    if match["gap"]:
        return match["item_end"] + ","
    return match["item_end"]


def parse_if_serialized(value: Any) -> Any:
    """Parses `value` if it is a text that holds a list or a dictionary. Returns any other value unchanged."""
    if not isinstance(value, str):
        return value
    parsed = embedded_value(value)
    return value if parsed is None else parsed


def as_label(value: object) -> str:
    """Returns a value as a label that can be compared with others, such as "yes" for " Yes".

    The label is stripped and in lower case. Unicode's NFKC form also turns look-alikes, such as the full-width letters
    of East Asian text, into the ordinary characters.
    """
    return unicodedata.normalize("NFKC", str(value)).strip().lower()

"""Single values as files hold them: a list or an object in a table's cell, a label, and a value for an error."""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

LIST_ITEM = re.compile(r"""('(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?|\})(\s+(?=['"{]))?""")


def as_text(value: Any) -> str:
    """A text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def describe(value: Any, limit: int = 60) -> str:
    """A value as it would stand in the file, cut short for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def embedded_value(text: str) -> list[Any] | dict[str, Any] | None:
    """The list or object in a table's cell: as JSON, or as pandas writes one, which is Python's or NumPy's form."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    try:
        try:
            return json.loads(text, strict=False)  # A cell may have line breaks as they were typed.
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(_with_commas(text))
            return json.loads(json.dumps(value)) if isinstance(value, list | dict) else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _with_commas(text: str) -> str:
    """NumPy writes no commas between a list's items, and Python would join its strings into one."""
    return LIST_ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)


def unpacked(value: Any) -> Any:
    """The list or object that a text holds. Any other value is returned as it is."""
    embedded = embedded_value(value) if isinstance(value, str) else None
    return value if embedded is None else embedded


def as_label(value: object) -> str:
    """Whatever its letter case and stray spaces, or the full-width letters of an East Asian keyboard."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()

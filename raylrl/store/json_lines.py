"""Writes a value as one line of JSON, for the logs in a run's folder and for the results that commands print."""

import json
import math
from collections.abc import Mapping
from typing import Any

_ENCODER = json.JSONEncoder(default=str)


def json_line(value: Any) -> str:
    """Returns the value as a line of strict JSON, in which NaN and infinity are null.

    The line is ASCII, so no reader splits it at a Unicode line separator. A type that JSON lacks is written as text.
    """
    return _ENCODER.encode(_as_strict_json(value)) + "\n"


def _as_strict_json(value: Any) -> Any:
    """Returns the value with text for every key, and with None for every number that is not finite."""
    # Most values are of these kinds, and they are tested first because the test for a mapping is slow.
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_strict_json(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return [_as_strict_json(element) for element in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value

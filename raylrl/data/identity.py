"""A row's identity: a digest of what the row asks, whatever its spelling or its place.

The split, the overlap check, retirement, rescoring and `compare` all go by it. Exports and sample files store it, so
no release may change how it is computed.
"""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_to_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def identity_of(asked: object, system_prompt: str | None = None) -> int:
    """A 64-bit digest of what `Task.asked_in` gives. A text is the same as one user turn with that text.

    A system message that only repeats the run's `system_prompt` does not count.
    """
    turns = _turns_in(asked)
    if turns is None:
        spelled = _canonical(asked)
    else:
        from_settings = ["system", _canonical(system_prompt)]
        spelled = [turn for turn in turns if turn != from_settings]
    return int.from_bytes(hashlib.blake2b(_to_json(spelled).encode(), digest_size=8).digest())


def opening_of(asked: object) -> str | None:
    """The first thing that the user says. None if `asked` is no conversation, or has no such text."""
    for role, text, *_ in _turns_in(asked) or []:
        if role == "user" and isinstance(text, str):
            return text
    return None


def as_text(identity: int) -> str:
    return f"{identity:016x}"


def _turns_in(asked: object) -> list[list[Any]] | None:
    """Each turn's role, text and calls, less the offer of tools and any closing answer. None for any other value."""
    if isinstance(asked, str):
        return [["user", _canonical(asked)]]
    if not isinstance(asked, list | tuple) or not asked:
        return None
    turns = []
    for message in asked:
        if not isinstance(message, dict) or "role" not in message:
            return None
        if message["role"] != "tools":
            calls = [_call_in(call) for call in message.get("tool_calls") or []]
            turns.append([str(message["role"]), _canonical(message.get("content") or ""), *calls])
    while len(turns) > 1 and turns[-1][0] == "assistant":
        turns.pop()
    return turns


def _call_in(call: dict[str, Any]) -> object:
    function = call.get("function", call)
    return [function.get("name"), _canonical(function.get("arguments"))]


def _canonical(value: object) -> object:
    """The same for a value from any file format: a table has numbers as text, and Parquet adds fields as nulls."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\r\n", "\n").strip()
    if isinstance(value, Mapping):
        return {str(name): _canonical(field) for name, field in value.items() if field is not None}
    if isinstance(value, list | tuple):
        turns = _turns_in(value)
        return turns if turns else list(map(_canonical, value))
    if isinstance(value, np.ndarray):
        return _canonical(value.tolist())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None else str(value)


class IdentitySet:
    """Many rows' identities, in 8 bytes each. An identity counts once for each of the `groups` that has it."""

    def __init__(self, groups: Iterable[np.ndarray] = ()) -> None:
        distinct = [np.unique(group) for group in groups]
        self.values = np.sort(np.concatenate([np.empty(0, np.uint64), *distinct]))

    def counts(self, identities: np.ndarray) -> np.ndarray:
        """For each of `identities`, how many groups have it."""
        return np.searchsorted(self.values, identities, "right") - np.searchsorted(self.values, identities, "left")

    def has(self, identities: np.ndarray) -> np.ndarray:
        return self.counts(identities) > 0

    def encoded(self) -> str:
        return base64.b64encode(np.unique(self.values).astype(">u8").tobytes()).decode()

    @staticmethod
    def decoded(text: str) -> "IdentitySet":
        return IdentitySet([np.frombuffer(base64.b64decode(text), ">u8").astype(np.uint64)])

"""Computes a row's identity: a digest of what the row asks, whichever file format it came in and wherever it stands.

Identities decide which rows count as the same: when rows are held out, checked for overlap with `data.eval`, dropped as
solved, scored again, or matched by `raylrl compare`. Saved models and files of sampled replies store identities, so no
release may change how they are computed.
"""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

IDENTITY_BYTES = 8
BIG_ENDIAN_UINT64 = ">u8"
"""The NumPy type in which identities are stored, so that their bytes are the same on every machine."""

CanonicalTurn = list[Any]
"""A turn of a conversation as it is digested: its role, its text, and then each of its tool calls."""

_to_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def identity_of(asked: object, system_prompt: str | None = None) -> int:
    """Returns a 64-bit digest of what a row asks: a text, a conversation or any other value that `Task.asked_in` gives.

    A text has the same identity as one user turn with that text. A system message that only repeats the run's
    `system_prompt` does not count.
    """
    turns = _canonical_turns(asked)
    if turns is None:
        canonical = _canonical(asked)
    else:
        system_turn_of_run = ["system", _canonical(system_prompt)]
        canonical = [turn for turn in turns if turn != system_turn_of_run]
    digest = hashlib.blake2b(_to_sorted_json(canonical).encode(), digest_size=IDENTITY_BYTES).digest()
    return int.from_bytes(digest)


def first_user_text(asked: object) -> str | None:
    """Returns the first text that the user says, or None if `asked` is no conversation or has no such text."""
    turns = _canonical_turns(asked)
    if turns is None:
        return None
    for role, text, *_calls in turns:
        if role == "user" and isinstance(text, str):
            return text
    return None


def identity_as_hex(identity: int) -> str:
    """Returns the identity as 16 hexadecimal digits, the form that it has outside NumPy arrays and in logs."""
    return f"{identity:016x}"


def _canonical_turns(asked: object) -> list[CanonicalTurn] | None:
    """Returns the turns of a text or a conversation, or None for any other value.

    The message that offers tools is left out, and so are the assistant's turns at the end, which are the answer.
    """
    if isinstance(asked, str):
        return [["user", _canonical(asked)]]
    if not isinstance(asked, list | tuple) or not asked:
        return None
    turns = []
    for message in asked:
        if not isinstance(message, dict) or "role" not in message:
            return None
        if message["role"] == "tools":
            continue
        calls = [_canonical_call(call) for call in message.get("tool_calls") or []]
        text = _canonical(message.get("content") or "")
        turns.append([str(message["role"]), text, *calls])
    while len(turns) > 1 and _role_of(turns[-1]) == "assistant":
        turns.pop()
    return turns


def _role_of(turn: CanonicalTurn) -> Any:
    return turn[0]


def _canonical_call(call: dict[str, Any]) -> object:
    """Returns a tool call's name and arguments, which may stand under "function" or in the call itself."""
    function = call.get("function", call)
    return [function.get("name"), _canonical(function.get("arguments"))]


def _canonical(value: object) -> object:
    """Returns a form of the value that is the same whichever file format it was read from.

    For example, a CSV file has numbers as text, and Parquet fills the fields that an object lacks with nulls.
    """
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\r\n", "\n").strip()
    if isinstance(value, Mapping):
        fields = {}
        for name, field in value.items():
            if field is not None:
                fields[str(name)] = _canonical(field)
        return fields
    if isinstance(value, list | tuple):
        turns = _canonical_turns(value)
        if turns:
            return turns
        return [_canonical(element) for element in value]
    if isinstance(value, np.ndarray):
        return _canonical(value.tolist())
    if isinstance(value, set | frozenset):
        return sorted(str(element) for element in value)
    if isinstance(value, float) and value.is_integer():  # 12.0, 12 and "12" all give "12".
        return str(int(value))
    if value is None:
        return None
    return str(value)


class IdentitySet:
    """A set of many rows' identities, which takes 8 bytes for each.

    The set is made from groups of identities, such as one for each data set. It holds an identity once for each group
    that has it, however often that group repeats it.
    """

    def __init__(self, groups: Iterable[np.ndarray] = ()) -> None:
        distinct_of_groups = [np.unique(group) for group in groups]
        no_identities = np.empty(0, np.uint64)  # NumPy cannot concatenate an empty list of arrays.
        self.values = np.sort(np.concatenate([no_identities, *distinct_of_groups]))
        """The identities in ascending order, each as often as there are groups that have it."""

    def counts(self, identities: np.ndarray) -> np.ndarray:
        """Returns, for each of `identities`, how many groups have it."""
        starts = np.searchsorted(self.values, identities, "left")
        ends = np.searchsorted(self.values, identities, "right")
        return ends - starts

    def has(self, identities: np.ndarray) -> np.ndarray:
        """Returns, for each of `identities`, whether any group has it."""
        return self.counts(identities) > 0

    def to_base64(self) -> str:
        """Returns the distinct identities as base64 text, for a JSON file."""
        content = np.unique(self.values).astype(BIG_ENDIAN_UINT64).tobytes()
        return base64.b64encode(content).decode()

    @staticmethod
    def from_base64(text: str) -> "IdentitySet":
        """Returns the set, as one group, for which `to_base64` gave this text."""
        identities = np.frombuffer(base64.b64decode(text), BIG_ENDIAN_UINT64).astype(np.uint64)
        return IdentitySet([identities])

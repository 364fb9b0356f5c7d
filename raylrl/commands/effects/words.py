"""Finds a *word*, a `key=value` argument of the command line, that a later word with the same key replaces.

Appending a word is the usual way to adjust a command. But a user who writes `reward=F reward=G` probably wants both.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from raylrl.errors import UsageError

FUNCTION_KEYS = ("reward", "tools")
SOURCE_KEYS = ("data.train", "data.eval")  # These settings name the files or data sets that rows come from.


class Word(NamedTuple):
    key: str
    value: str


def describe_replaced_words(words: Sequence[str]) -> list[str]:
    """Returns a phrase, such as "the earlier reward", for each reward, tool or source that a later word replaces.

    Raises if a word directly follows the one that it replaces, as the two were then meant as a list. Also raises for
    two config files.
    """
    parsed_words = [Word(*word.removeprefix("--").split("=", 1)) for word in words]
    config_files = {word.value for word in parsed_words if word.key == "config"}
    if len(config_files) > 1:
        raise UsageError("config is given twice, and only one file is read. Put the settings of both into one file.")

    phrases = []
    for setting in (*FUNCTION_KEYS, *SOURCE_KEYS):
        positions = [position for position, word in enumerate(parsed_words) if _sets(word, setting)]
        for earlier_position, later_position in pairwise(positions):
            earlier = parsed_words[earlier_position]
            later = parsed_words[later_position]
            if not _replaces(earlier, later, setting):
                continue
            if later_position == earlier_position + 1:
                raise UsageError(f"{later.key} replaces the {earlier.key} before it. {_how_to_name_several(setting)}")
            phrases.append(f"the earlier {earlier.key}")
    return phrases


def _sets(word: Word, setting: str) -> bool:
    """Returns whether `word` sets `setting`, or a named source within it, as data.train.math=FILE does."""
    return word.key == setting or (setting in SOURCE_KEYS and word.key.startswith(f"{setting}."))


def _replaces(earlier: Word, later: Word, setting: str) -> bool:
    """Returns whether `later` discards the value that `earlier` gave `setting`."""
    # A repeated word loses nothing, and null is the way to clear a setting on purpose.
    if earlier == later or earlier.value == "null" or later.value == "null":
        return False
    are_merged = _gives_named_entries(earlier, setting) and _gives_named_entries(later, setting)
    return not are_merged


def _gives_named_entries(word: Word, setting: str) -> bool:
    """Returns whether `word` gives named entries, as data.train.math=FILE and data.train={math: FILE} both do."""
    return word.key != setting or word.value.startswith("{")


def _how_to_name_several(key: str) -> str:
    if key in SOURCE_KEYS:
        return f"Name several as a list, as in {key}=[A,B], or each by a name, as in {key}.first=A {key}.second=B."
    return f"Name several with commas between, as in {key}=A,B."

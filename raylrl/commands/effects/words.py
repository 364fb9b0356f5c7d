"""Words that a later word replaces. That is how a list of words is adjusted, but it is no way to name several files."""

from collections.abc import Sequence
from itertools import pairwise

from raylrl.errors import UsageError

SEVERAL_FUNCTIONS = "Name several with commas between, as in {key}=A,B."
SEVERAL_SOURCES = "Name several as a list, as in {key}=[A,B], or each by a name, as in {key}.first=A {key}.second=B."
TAKES_SEVERAL = {
    "reward": SEVERAL_FUNCTIONS,
    "tools": SEVERAL_FUNCTIONS,
    "data.train": SEVERAL_SOURCES,
    "data.eval": SEVERAL_SOURCES,
}


def replaced_words(words: Sequence[str]) -> list[str]:
    """A phrase for each reward, tool or source that is replaced. Raises if the two stand side by side, as in a list."""
    pairs = [word.removeprefix("--").split("=", 1) for word in words]
    configs = {value for key, value in pairs if key == "config"}
    if len(configs) > 1:
        raise UsageError("config is given twice, and only one file is read. Put the settings of both into one file.")

    phrases = []
    for key, advice in TAKES_SEVERAL.items():
        is_source = advice == SEVERAL_SOURCES
        places = []
        for place, (name, _) in enumerate(pairs):
            if name == key or (is_source and name.startswith(f"{key}.")):
                places.append(place)
        for earlier, later in pairwise(places):
            if not _replaces(pairs[earlier], pairs[later], key):
                continue
            if later == earlier + 1:
                both = f"{pairs[later][0]} replaces the {pairs[earlier][0]} before it"
                raise UsageError(f"{both}. {advice.format(key=key)}")
            phrases.append(f"the earlier {pairs[earlier][0]}")
    return phrases


def _replaces(earlier: list[str], later: list[str], key: str) -> bool:
    """Words that set the keys of named sources add to each other, and to a table in braces."""
    (earlier_key, earlier_value), (later_key, later_value) = earlier, later
    if earlier == later or "null" in (earlier_value, later_value):
        return False
    earlier_is_table = earlier_key != key or earlier_value.startswith("{")
    later_is_table = later_key != key or later_value.startswith("{")
    return not (earlier_is_table and later_is_table)

"""The gated reward of a pair of texts. Training and evaluation both use it."""

import math
import re
from pathlib import Path

import yaml

from raylrl.tasks.writing.settings import Band, RewardSettings

_LISTS = yaml.safe_load(Path(__file__).with_name("words.yaml").read_text("utf-8"))
STOP_WORDS = frozenset(_LISTS["stop_words"])
TRANSITIONS: list[list[str]] = list(_LISTS["transitions"].values())


def measure(first: str, second: str, settings: RewardSettings) -> dict[str, float]:
    """The counts, each level's reward whatever the gates say, and the two totals."""
    counts = len(first.split()), len(second.split())
    vocabularies = [set(re.findall(r"\w+", text.lower())) for text in (first, second)]
    length_ratio = len(second) / len(first) if first else 0.0
    vocabulary_ratio = len(vocabularies[1]) / len(vocabularies[0]) if vocabularies[0] else 0.0
    jaccard = _jaccard(vocabularies[0] - STOP_WORDS, vocabularies[1] - STOP_WORDS)
    kinds = _transition_kinds(first + second if settings.transitions_in == "both" else second, settings.whole_words)

    length, vocabulary = _band(length_ratio, settings.length_ratio), _band(vocabulary_ratio, settings.vocabulary_ratio)
    flow = 0.4 + 0.05 * (kinds - 1) if kinds else 0.0
    levels = [  # None is a closed gate.
        0.5 if all(settings.words[0] <= count <= settings.words[1] for count in counts) else None,
        length,
        None if vocabulary is None else 0.5 * vocabulary,
        0.4 * flow + 0.6 * min(jaccard / settings.jaccard_cap, 1),
    ]
    passed = levels[: levels.index(None)] if None in levels else levels
    return {
        **{f"words_{index}": count for index, count in enumerate(counts)},
        **{f"characters_{index}": len(text) for index, text in enumerate((first, second))},
        **{f"distinct_words_{index}": len(words) for index, words in enumerate(vocabularies)},
        "length_ratio": length_ratio,
        "vocabulary_ratio": vocabulary_ratio,
        "jaccard": jaccard,
        "transition_kinds": kinds,
        **{f"level_{number}_reward": level or 0.0 for number, level in enumerate(levels, 1)},
        "gated_total_reward": sum(level or 0.0 for level in passed),
        "ungated_total_reward": sum(level or 0.0 for level in levels),
    }


def _band(value: float, band: Band) -> float | None:
    """None outside the band's closed range."""
    start, full_from, full_until, end = (math.inf if it is None else it for it in band)
    if not start <= value <= end:
        return None
    if value < full_from:
        return (value - start) / (full_from - start)
    return 1.0 if value <= full_until or end == math.inf else (end - value) / (end - full_until)


def _jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0


def _transition_kinds(text: str, whole_words: bool) -> int:
    text = text.lower()

    def occurs(phrase: str) -> bool:
        return bool(re.search(rf"\b{re.escape(phrase)}\b", text)) if whole_words else phrase in text

    return sum(any(map(occurs, phrases)) for phrases in TRANSITIONS)
